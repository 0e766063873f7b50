// Calls the five headline operations as a downstream program would, and checks the results on the host.
#include <cuda_runtime_api.h>
#include <fusewright/fusewright.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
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
  explicit Array(std::size_t size, float scale = 3) : host(size) {
    static std::mt19937 bits;
    for (float& value : host) value = std::uniform_real_distribution<float>(-scale, scale)(bits);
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

// Runs an operation with the workspace that it asks for.
template <class Args>
void run(fw::Status (*operation)(const Args&, const fw::Context&), const Args& args) {
  fw::Context context;
  fw::Plan plan;
  expect_ok(fw::query(args, context, plan));
  if (plan.workspace_bytes > 0)
    expect(operation(args, context).code == fw::StatusCode::kWorkspaceTooSmall,
           "a missing workspace is refused");
  expect_ok(cudaMalloc(&context.workspace, context.workspace_bytes = plan.workspace_bytes));
  expect_ok(operation(args, context));
  expect_ok(cudaFree(context.workspace));
}

void expect_close(Array& result, const std::vector<double>& reference, const char* what) {
  result.download();
  double error = 0, size = 0;
  for (std::size_t i = 0; i < reference.size(); ++i)
    error += std::pow(result.host[i] - reference[i], 2), size += std::pow(reference[i], 2);
  expect(std::sqrt(error / size) <= 0x1p-20, what);
}

template <class A, class B>
double dot(const A* a, int a_stride, const B* b, int b_stride, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double{a[i * a_stride]} * b[i * b_stride];
  return sum;
}

double gelu(double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }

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
  run(fw::activate, args);
  std::vector<double> reference;
  for (const float x : input.host) reference.push_back(gelu(x));
  expect_close(output, reference, "gelu is right");
}

void test_linear() {
  constexpr int kM = 128, kN = 512, kK = 1024;
  Array input(kM * kK), weight(kN * kK, 0.03f), bias(kN), output(kM * kN);
  fw::LinearArgs args;
  args.activation = fw::Activation::kSilu, args.scale = 2;
  args.input = input.view({kM, kK}), args.weight = weight.view({kN, kK}), args.bias = bias.view({kN});
  args.output = output.view({kM, kN});
  run(fw::linear, args);
  std::vector<double> reference;
  for (int i = 0; i < kM * kN; ++i) {
    const double sum = dot(&input.host[i / kN * kK], 1, &weight.host[i % kN * kK], 1, kK) + bias.host[i % kN];
    reference.push_back(2 * sum / (1 + std::exp(-sum)));
  }
  expect_close(output, reference, "linear is right");
}

// K is long, so this product is split and needs a workspace.
void test_transposed_matmul() {
  constexpr int kM = 40, kN = 24, kK = 30'000;
  Array a(kK * kM), b(kK * kN), output(kM * kN);
  fw::MatmulArgs args;
  args.a = a.view({kM, kK}), args.a.strides[0] = 1, args.a.strides[1] = kM;
  args.b = b.view({kK, kN}), args.output = output.view({kM, kN});
  run(fw::matmul, args);
  output.download();
  for (int i = 0; i < kM * kN; ++i) {
    const float *left = &a.host[i / kN], *right = &b.host[i % kN];
    double magnitude = 0;
    for (int k = 0; k < kK; ++k) magnitude += std::abs(left[k * kM] * right[k * kN]);
    expect(std::abs(output.host[i] - dot(left, kM, right, kN, kK)) <= 0x1p-20 * magnitude, "matmul is right");
  }
}

void test_convolution_block() {
  constexpr int kSamples = 3, kIn = 16, kOut = 24, kSide = 9, kKernel = 4, kGroups = 3;
  constexpr int kExtent = 2 * (kSide - 1) + kKernel, kArea = kExtent * kExtent, kTaps = kKernel * kKernel;
  Array input(kSamples * kIn * kSide * kSide), weight(kIn * kOut * kTaps, 0.1f),
      output(kSamples * kOut * kArea);
  fw::ConvTranspose2dGroupNormArgs args;
  args.stride[0] = args.stride[1] = 2, args.num_groups = kGroups, args.pre_activation = fw::Activation::kGelu;
  args.input = input.view({kSamples, kIn, kSide, kSide}),
  args.weight = weight.view({kIn, kOut, kKernel, kKernel});
  args.output = output.view({kSamples, kOut, kExtent, kExtent});
  run(fw::conv_transpose2d_group_norm, args);

  std::vector<double> reference(output.host.size());
  for (int plane = 0; plane < kSamples * kOut; ++plane) {
    for (int pixel = 0; pixel < kSide * kSide; ++pixel) {
      for (int tap = 0; tap < kTaps; ++tap) {
        const int y = pixel / kSide * 2 + tap / kKernel, x = pixel % kSide * 2 + tap % kKernel;
        reference[plane * kArea + y * kExtent + x] +=
            dot(&input.host[plane / kOut * kIn * kSide * kSide + pixel], kSide * kSide,
                &weight.host[plane % kOut * kTaps + tap], kOut * kTaps, kIn);
      }
    }
  }
  constexpr int kGroupSize = kOut / kGroups * kArea;
  for (double* group = reference.data(); group < reference.data() + reference.size(); group += kGroupSize) {
    double mean = 0;
    for (int i = 0; i < kGroupSize; ++i) mean += (group[i] = gelu(group[i])) / kGroupSize;
    for (int i = 0; i < kGroupSize; ++i) group[i] -= mean;
    const double deviation = std::sqrt(dot(group, 1, group, 1, kGroupSize) / kGroupSize + args.eps);
    for (int i = 0; i < kGroupSize; ++i) group[i] /= deviation;
  }
  expect_close(output, reference, "the convolution block is right");
}

void test_recurrent_step() {
  constexpr int kB = 8, kI = 1024, kH = 256, kO = 128;
  Array input(kB * kI, 1), hidden(kB * kH, 1), i2h(kH * (kI + kH), 0.02f), h2o(kO * kH, 0.1f),
      output(kB * kO), new_hidden(kB * kH);
  fw::VanillaRnnArgs args;
  args.input = input.view({kB, kI}), args.hidden = hidden.view({kB, kH});
  args.i2h_weight = i2h.view({kH, kI + kH}), args.h2o_weight = h2o.view({kO, kH});
  args.output = output.view({kB, kO}), args.new_hidden = new_hidden.view({kB, kH});
  run(fw::vanilla_rnn, args);
  std::vector<double> state, reference;
  for (int i = 0; i < kB * kH; ++i) {
    const float* row = &i2h.host[i % kH * (kI + kH)];
    state.push_back(std::tanh(dot(&input.host[i / kH * kI], 1, row, 1, kI) +
                              dot(&hidden.host[i / kH * kH], 1, row + kI, 1, kH)));
  }
  for (int i = 0; i < kB * kO; ++i)
    reference.push_back(dot(&state[i / kO * kH], 1, &h2o.host[i % kO * kH], 1, kH));
  expect_close(new_hidden, state, "the new state is right");
  expect_close(output, reference, "the step's output is right");
}

void test_kernels() {
  test_gelu();
  test_linear();
  test_transposed_matmul();
  test_convolution_block();
  test_recurrent_step();
}

// A kernel's limit on shared memory belongs to a context.
void test_new_contexts() {
  expect_ok(cudaDeviceReset());
  test_kernels();

  void* create = nullptr;
  expect_ok(cudaGetDriverEntryPointByVersion("cuCtxCreate", &create, 3020, cudaEnableDefault));
  void* context = nullptr;
  expect(reinterpret_cast<int (*)(void**, unsigned, int)>(create)(&context, 0, 0) == 0, "a second context");
  test_kernels();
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
  test_kernels();
  test_new_contexts();
  std::printf("kernels ran and are right\n");
}
