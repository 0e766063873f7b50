// Calls the library through fusewright/torch.h, and checks the results against libtorch in float64.
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <c10/core/StreamGuard.h>
#include <fusewright/torch.h>

#include <cstdio>

namespace fw = fusewright;

namespace {

template <class Body>
void expect_refusal(const std::string& message, Body body) {
  try {
    body();
  } catch (const c10::Error& error) {
    TORCH_CHECK(error.msg().find(message) != std::string::npos, error.msg());
    return;
  }
  TORCH_CHECK(false, "nothing said: ", message);
}

at::Tensor wide(const at::Tensor& tensor) { return tensor.to(at::kCPU, at::kDouble); }

void expect_close(const at::Tensor& result, const at::Tensor& reference) {
  const double error = ((wide(result) - reference).norm() / reference.norm()).item<double>();
  TORCH_CHECK(error <= 0x1p-21, "the relative error is ", error);
}

void test_on_the_gpu() {
  const c10::StreamGuard on_side_stream(
      c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool({at::kCUDA, 0}));
  const at::Tensor x = at::randn({600, 2048}, at::kCUDA), weight = at::randn({904, 2048}, at::kCUDA) / 45,
                   bias = at::randn({904}, at::kCUDA), image = at::randn({3, 904, 9, 7}, at::kCUDA);
  expect_close(fw::aten::activate(x.t(), fw::Activation::kGelu), at::gelu(wide(x).t()));
  expect_close(fw::aten::linear(x, weight, bias, fw::Activation::kSilu),
               at::silu(at::linear(wide(x), wide(weight), wide(bias))));
  expect_close(fw::aten::group_norm(image, 8, bias), at::group_norm(wide(image), 8, wide(bias)));

  const fw::aten::Call call(x.device());
  const at::Tensor product = at::empty({600, 904}, x.options());
  fw::MatmulArgs args;
  args.a = call.view(x), args.b = call.view(weight.t()), args.output = call.view(product);
  call.run(fw::matmul, args);
  expect_close(product, wide(x).mm(wide(weight).t()));

  expect_refusal("bias must have shape (600)", [&] { fw::aten::linear(x, x, bias); });
  expect_refusal("is on cpu", [&] { fw::aten::linear(x, weight.cpu()); });
  expect_refusal("is Double", [&] { fw::aten::linear(x, weight.to(at::kDouble)); });
  expect_refusal("needs a gradient", [&] { fw::aten::linear(x, weight.detach().requires_grad_()); });
}

}  // namespace

int main() {
  expect_refusal("not on a CUDA device", [] { fw::aten::activate(at::randn({4}), fw::Activation::kSilu); });
  std::printf("fusewright %s\n", fw::version());
  if (!at::hasCUDA()) return 0;
  test_on_the_gpu();
  std::printf("kernels ran and are right\n");
}
