// Calls the library as a downstream program would, and checks the results on the host.
#include <cuda_runtime_api.h>
#include <fusewright/fusewright.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace fw = fusewright;

namespace {

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

void expect_ok(const fw::Status& status) { expect(status.ok(), status.message); }
void expect_ok(cudaError_t error) { expect(error == cudaSuccess, cudaGetErrorString(error)); }

// Values on the host, and a copy on the device.
struct Array {
  explicit Array(std::size_t size) : host(size) {
    for (std::size_t i = 0; i < size; ++i) host[i] = 3 * std::sin(0.37f * static_cast<float>(i * i % 1009));
    expect_ok(cudaMalloc(&device, size * sizeof(float)));
    expect_ok(cudaMemcpy(device, host.data(), size * sizeof(float), cudaMemcpyHostToDevice));
  }
  Array(const Array&) = delete;
  ~Array() { cudaFree(device); }

  void download() {
    expect_ok(cudaMemcpy(host.data(), device, host.size() * sizeof(float), cudaMemcpyDeviceToHost));
  }
  fw::Tensor view(std::initializer_list<std::int64_t> sizes) const {
    return fw::contiguous(device, fw::DType::kFloat32, sizes);
  }

  std::vector<float> host;
  void* device = nullptr;
};

void test_refusal() {
  float value = 0;
  fw::ActivationArgs args;
  args.input = fw::contiguous(&value, fw::DType::kFloat32, {2, 3});
  args.output = fw::contiguous(&value, fw::DType::kFloat32, {3, 2});
  const fw::Status status = fw::activate(args, fw::Context{});
  expect(status.code == fw::StatusCode::kInvalidArgument, "a wrong shape is refused");
  expect(std::strstr(status.message, "output must have shape (2, 3)") != nullptr, status.message);
}

void test_gelu() {
  constexpr int kSize = 100'003;
  Array input(kSize), output(kSize);
  fw::ActivationArgs args;
  args.activation = fw::Activation::kGelu;
  args.input = input.view({kSize});
  args.output = output.view({kSize});
  expect_ok(fw::activate(args, fw::Context{}));
  output.download();
  for (int i = 0; i < kSize; ++i) {
    const double x = input.host[i];
    expect(std::abs(output.host[i] - x * std::erfc(-x / std::sqrt(2.0)) / 2) <= 0x1p-21 * std::abs(x),
           "gelu is right");
  }
}

// K is long, so this product is split and needs a workspace.
void test_linear() {
  constexpr int kM = 40, kN = 24, kK = 30'000;
  Array input(kM * kK), weight(kN * kK), bias(kN), output(kM * kN);
  fw::LinearArgs args;
  args.activation = fw::Activation::kRelu;
  args.input = input.view({kM, kK});
  args.weight = weight.view({kN, kK});
  args.bias = bias.view({kN});
  args.output = output.view({kM, kN});

  fw::Context context;
  fw::Plan plan;
  expect_ok(fw::query(args, context, plan));
  expect(fw::linear(args, context).code == fw::StatusCode::kWorkspaceTooSmall,
         "a missing workspace is refused");
  Array workspace(plan.workspace_bytes / sizeof(float));
  context.workspace = workspace.device;
  context.workspace_bytes = plan.workspace_bytes;
  expect_ok(fw::linear(args, context));

  output.download();
  for (int i = 0; i < kM * kN; ++i) {
    double sum = bias.host[i % kN], magnitude = std::abs(sum);
    for (int k = 0; k < kK; ++k) {
      const double term = double{input.host[i / kN * kK + k]} * weight.host[i % kN * kK + k];
      sum += term;
      magnitude += std::abs(term);
    }
    expect(std::abs(output.host[i] - std::fmax(sum, 0)) <= 0x1p-20 * magnitude, "linear is right");
  }
}

}  // namespace

int main() {
  std::printf("fusewright %s for %s\n", fw::version(), fw::architectures());
  test_refusal();
  if (const fw::Status status = fw::check_device(); !status.ok()) {
    expect(status.code == fw::StatusCode::kUnsupportedDevice, status.message);
    std::printf("no kernel ran: %s\n", status.message);
    return 0;
  }
  test_gelu();
  test_linear();
  std::printf("kernels ran and are right\n");
}
