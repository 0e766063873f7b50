// What the convolution's operators share with those that replace aten's.
#pragma once

#include "torch/registry.h"

namespace fusewright::operators {

struct Geometry {
  Pair stride, padding, output_padding;
  int64_t groups;
  Pair dilation;

  // Returns whether stock's results are channels-last. Where it does not use cuDNN it uses products, which
  // follow their own flag and give contiguous results.
  template <class Args>
  bool set(Args& args, LibraryCall& call, Handle x, Handle weight) const {
    const auto copy = [](Pair pair, int64_t (&field)[2]) { field[0] = pair.y, field[1] = pair.x; };
    copy(stride, args.stride), copy(padding, args.padding), copy(output_padding, args.output_padding),
        copy(dilation, args.dilation);
    args.groups = groups, args.input = call.view("x", x), args.weight = call.view("weight", weight);
    const bool uses_cudnn =
        output_padding.y < stride.y && output_padding.x < stride.x && !call.is_set(Flag::kCudnnDisabled);
    args.precision = call.precision(args.input, uses_cudnn ? Flag::kConvolutionTf32 : Flag::kMatmulTf32);
    if (!uses_cudnn) call.keep_from_stock();
    return uses_cudnn && (looks_channels_last(args.input) || looks_channels_last(args.weight));
  }

  // Sizes may wrap round or be cut off at zero. The library then names the argument that is at fault.
  template <class Args>
  static Tensor output_of(const Args& args, DType dtype, bool is_channels_last) {
    const auto size = [](uint64_t value) { return std::max<int64_t>(value, 0); };
    const auto extent = [&](int axis) {
      const uint64_t steps = args.input.sizes[2 + axis] - 1, taps = args.weight.sizes[2 + axis] - 1;
      return size(steps * args.stride[axis] + taps * args.dilation[axis] + args.output_padding[axis] + 1 -
                  uint64_t{2} * args.padding[axis]);
    };
    return dense(
        dtype,
        {args.input.sizes[0], size(uint64_t{1} * args.weight.sizes[1] * args.groups), extent(0), extent(1)},
        is_channels_last);
  }

  stock::Array stock(Handle x, Handle weight, Handle bias) const {
    return stock::call("aten::convolution", "", stock::of(x), stock::of(weight), stock::if_any(bias),
                       stock::of(stride), stock::of(padding), stock::of(dilation), true,
                       stock::of(output_padding), groups);
  }
};

}  // namespace fusewright::operators
