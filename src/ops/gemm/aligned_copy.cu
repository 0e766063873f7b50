// Makes the copies of aligned_copy.h.
//
// A thread gathers a few 16-byte chunks, and issues all its loads before it stores. They lie a block's width
// apart or, in a copy that transposes, side by side. Threads do not synchronise.
#include "block/vector.cuh"
#include "ops/gemm/aligned_copy.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = AlignedCopies::kThreads, kChunks = AlignedCopies::kChunksOfThread;

template <class Bits>
__global__ void __launch_bounds__(kThreads) aligned_copy_kernel(const __grid_constant__ AlignedCopies all) {
  uint32_t block = blockIdx.x;
  const AlignedCopies::Copy* copy = all.copies;
  while (block >= copy->blocks) block -= copy++->blocks;
  wait_for_previous_kernel();

  Chunk chunks[kChunks];
  int places[kChunks];
  const Bits* sources[kChunks];
  int counts[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    uint32_t line, chunk;
    if (copy->transposes()) {
      const uint32_t index = block * kThreads + threadIdx.x;
      line = index % copy->all_lines, chunk = index / copy->all_lines * kChunks + i;
    } else {
      line = (block * kChunks + i) * kThreads + threadIdx.x, chunk = peel(line, copy->chunks);
    }
    const bool exists = line < copy->all_lines && chunk < copy->chunks.value();
    places[i] = exists ? static_cast<int>(line * copy->chunks.value() + chunk) : -1;
    const int position = chunk * kVectorWidth<Bits>;
    const Bits* source = static_cast<const Bits*>(copy->source) + position * copy->position_stride +
                         peel(line, copy->lines) * copy->line_stride;
    source += peel(line, copy->inner_matrices) * copy->matrix_strides[0];
    sources[i] = source + line * copy->matrix_strides[1], counts[i] = exists ? copy->length - position : 0;
  }
  const auto load = [&](int64_t stride) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = gather(sources[i], stride, counts[i]);
  };
  copy->position_stride == 1 ? load(1) : load(copy->position_stride);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (places[i] >= 0) chunks[i].store_global(static_cast<Chunk*>(copy->target)[places[i]].elements);
  }
}

}  // namespace

void launch_aligned_copies(const AlignedCopies& copies, const Execution& execution) {
  int64_t blocks = 0;
  for (int i = 0; i < copies.count; ++i) blocks += copies.copies[i].blocks;
  if (blocks == 0) return;
  dispatch_type(copies.dtype, [&]<class T>() {
    launch<aligned_copy_kernel<BitsOf<T>>>(execution, {blocks, kThreads}, copies);
  });
}

}  // namespace fusewright
