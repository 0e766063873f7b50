// All that a call's plan may depend on: its options, the card, and each tensor but for its address, of which
// only the alignment counts.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <string>

#include "runtime/execution.h"

namespace fusewright {

class SignatureWriter {
 public:
  explicit SignatureWriter(std::string& text) : text_(text) { text_.clear(); }

  void add_bytes(const void* bytes, std::size_t count) {
    text_.append(static_cast<const char*>(bytes), count);
  }

  void add(std::initializer_list<int64_t> words) { add_bytes(words.begin(), words.size() * sizeof(int64_t)); }

  // It has not been validated yet.
  void add(const Tensor& tensor) {
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    const int32_t alignment = address ? std::countr_zero(address | kWorkspaceAlignment) : -1;
    int64_t words[2 + 2 * kMaxRank] = {tensor.rank,
                                       int64_t{static_cast<int32_t>(tensor.dtype)} * 16 + alignment};
    const int rank = std::clamp(tensor.rank, 0, kMaxRank);
    for (int axis = 0; axis < rank; ++axis)
      words[2 + 2 * axis] = tensor.sizes[axis], words[3 + 2 * axis] = tensor.strides[axis];
    add_bytes(words, (2 + 2 * rank) * sizeof(int64_t));
  }

 private:
  std::string& text_;
};

// It lasts until the thread's next.
template <class Args>
const std::string& signature_of(const char* operation, Args args, std::size_t tensors_offset,
                                const Device& device, uint32_t candidate) {
  thread_local std::string text;
  SignatureWriter writer(text);
  writer.add({reinterpret_cast<int64_t>(operation), device.ordinal, device.capability, device.multiprocessors,
              device.hopper, candidate});
  if constexpr (requires { args.batch_sizes; }) {
    const int64_t steps = args.batch_sizes ? std::max<int64_t>(args.packed_steps, 0) : -1;
    writer.add({steps, static_cast<int64_t>(args.kind)});
    // Each step has a row, so a longer list will be refused unread.
    if (steps > 0 && steps <= args.input.sizes[0])
      writer.add_bytes(args.batch_sizes, steps * sizeof(int64_t));
    args.batch_sizes = nullptr;
  }
  __builtin_clear_padding(&args);
  writer.add_bytes(&args, tensors_offset);
  for (std::size_t offset = tensors_offset; offset + sizeof(Tensor) <= sizeof(Args); offset += sizeof(Tensor))
    writer.add(*reinterpret_cast<const Tensor*>(reinterpret_cast<const char*>(&args) + offset));
  return text;
}

}  // namespace fusewright
