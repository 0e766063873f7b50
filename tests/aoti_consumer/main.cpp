// aoti_consumer PACKAGE DEVICE prints the model's output for 64 rows of 256.
#include <ATen/ops/linspace.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>

int main(int, char** arguments) {
  const c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Tensor x = at::linspace(-1, 1, 64 * 256, at::Device(arguments[2])).view({64, 256});
  const at::Tensor y = model.run({x})[0].cpu();
  for (int64_t i = 0; i < y.numel(); ++i) std::printf("%.9g\n", y.const_data_ptr<float>()[i]);
}
