// What GroupNorm's operators share with the convolution that ends in one.
#pragma once

#include "torch/registry.h"

#define NORM_OPTIONS "SymInt num_groups, float eps, str? pre_activation, str? activation, bool float32_output"

namespace fusewright::operators {

struct NormOptions {
  int64_t num_groups;
  double eps;
  ActivationFunction pre_activation, activation;
  bool float32_output;

  template <class Args>
  void set(Args& args) const {
    args.num_groups = num_groups, args.eps = static_cast<float>(eps);
    args.pre_activation = pre_activation.kind, args.pre_negative_slope = pre_activation.negative_slope;
    set_activation(args, activation);
  }

  DType output_type(const Tensor& x) const { return float32_output ? DType::kFloat32 : x.dtype; }

  // Stock refuses a single sample whose groups are single values.
  void check_enough_values(const Tensor& output) const;

  stock::Array stock(const stock::Array& x, Handle weight, Handle bias) const;
};

}  // namespace fusewright::operators
