// What the convolution's operators share with those that replace aten's.
#pragma once

#include "torch/registry.h"

namespace fusewright::operators {

// Such as conv1d or conv_transpose2d.
struct ConvKind {
  int axes;
  bool is_transposed;
};

struct Geometry {
  PerAxis stride, padding, output_padding;
  int64_t groups;
  PerAxis dilation;

  // Returns whether stock's results are channels-last.
  template <class Args>
  bool set(Args& args, LibraryCall& call, ConvKind kind, Handle x, Handle weight) const {
    args.input = call.view("x", x), args.weight = call.view("weight", weight);
    args.geometry = of_library(kind, args.input);
    const bool is_on_cudnn = uses_cudnn(call, kind);
    args.precision =
        is_plain_depthwise(kind, args.input, args.weight, is_on_cudnn)
            ? Precision::kFloat32
            : call.precision(args.input, is_on_cudnn ? Flag::kConvolutionTf32 : Flag::kMatmulTf32);
    if (args.precision == Precision::kTf32 && is_small(kind, args.input, args.weight) &&
        !call.is_set(Flag::kTf32AtAnySize))
      args.precision = Precision::kFloat32;
    if (!is_on_cudnn && kind.is_transposed) call.keep_from_stock();
    return is_on_cudnn && (looks_channels_last(args.input) || looks_channels_last(args.weight));
  }

  stock::Array stock(ConvKind kind, Handle x, Handle weight, Handle bias) const;

 private:
  ConvGeometry of_library(ConvKind kind, const Tensor& x) const;

  // Otherwise stock uses products, which follow their own flag and give contiguous results.
  bool uses_cudnn(const LibraryCall& call, ConvKind kind) const;

  // Whether stock has a kernel of its own for it, which knows no TF32.
  bool is_plain_depthwise(ConvKind kind, const Tensor& x, const Tensor& weight, bool is_on_cudnn) const;

  // Whether cuDNN is more likely than not to keep full precision, though it may use TF32.
  bool is_small(ConvKind kind, const Tensor& x, const Tensor& weight) const;
};

// Sizes may wrap round or be cut off at zero. The library then names the argument that is at fault.
Tensor output_of(const ConvGeometry& geometry, const Tensor& x, const Tensor& weight, DType dtype,
                 bool is_channels_last);

// cuDNN's repeatable gradients are its slow ones.
inline void keep_repeatable_gradients(LibraryCall& call, const ConvGeometry& geometry) {
  if (geometry.transposed) call.keep_from_stock_if(Flag::kDeterministic);
}

}  // namespace fusewright::operators
