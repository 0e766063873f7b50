// Brings float32 operands of any layout and alignment to shared memory, in another form.
//
// Two warpgroups load a stage of 32 of K into registers. Each four values become a 16-byte chunk in one or
// two planes, which are K-major in the 128-byte swizzle.
#pragma once

#include "block/operand.h"
#include "block/sm90/pipeline.cuh"
#include "block/vector.cuh"

namespace fusewright::sm90 {

inline constexpr int kFedDepth = 32, kFedLineBytes = kFedDepth * sizeof(float);
inline constexpr int kFeeders = 2 * kWarpgroupSize;

// One thread's share of an operand's stages: four of K, in evenly spaced runs of rows.
//
// Runs of four are vectors in either major order. With them, rows of A are paired as sums.cuh has them.
template <Side kSide, int kRows, int kRun>
class Feeder {
 public:
  __device__ __forceinline__ explicit Feeder(const Lines& lines)
      : operand_(lines.operand),
        is_along_k_(lines.vectors == Vectors::kAlongK),
        is_across_(lines.vectors == Vectors::kAcrossLines),
        rows_(lines.count),
        place_(fresh_thread_index() & (kFeeders - 1)) {
    if (major_of(operand_) == Major::kRow) place_ = across(place_);
    const auto [row, chunk] = first_place();
    source_ = &lines.at(row, 4 * chunk);
  }

  // Loads the next stage, with which `depth` of K begins.
  __device__ __forceinline__ void load(int depth) {
    const auto [row, chunk] = first_place();
    const int rows_left = rows_ - row, depth_left = depth - 4 * chunk;
    const auto exists = [&](int i, int j) { return j < depth_left && row_of(i) < rows_left; };
    if (is_along_k_) {
      for_each_row(
          [&](int i, const float* source) { held_[i] = exists(i, 0) ? Quad::load(source) : Quad{}; });
    } else if (kRun > 1 && is_across_) {
      const float* source = source_;
#pragma unroll
      for (int j = 0; j < 4; ++j, source += operand_.k_stride) {
#pragma unroll
        for (int i = 0; i < kHeld; i += kRun) {
          if constexpr (kRun > 1) held_[i + j] = exists(i, j) ? Quad::load(source + row_of(i)) : Quad{};
        }
      }
    } else {
      for_each_row([&](int i, const float* source) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          held_[i].elements[j] = exists(i, j) ? source[j * operand_.k_stride] : 0.0f;
      });
    }
    source_ += kFedDepth * operand_.k_stride;
  }

  // `convert(values, chunks)` makes each plane's chunk of four values.
  template <int kPlanes, class Convert>
  __device__ __forceinline__ void store(char* target, Convert convert) const {
    if constexpr (kRun > 1) {
      if (is_across_) return store_as<true, kPlanes>(target, convert);
    }
    store_as<false, kPlanes>(target, convert);
  }

 private:
  using Quad = Vector<float, 4>;
  static constexpr int kApart = kFeeders / 8, kHeld = kRows / kApart;
  static constexpr bool kPairsRows = kRun > 1 && kSide == Side::kA;

  // Gives neighbouring threads neighbouring rows: with runs, as many as can store without bank conflicts.
  __device__ __forceinline__ static unsigned across(unsigned thread) {
    constexpr int kNeighbours = kRun == 1 ? kApart : kPairsRows ? 4 : 2;
    return (thread / (8 * kNeighbours) * kNeighbours + thread % kNeighbours) * 8 + thread / kNeighbours % 8;
  }

  // The first row, and the chunk of K. They share a register, since few are free.
  __device__ __forceinline__ uint2 first_place() const {
    const unsigned place = fresh(place_);
    return {kRun * (place / 8), place % 8};
  }

  __device__ __forceinline__ static constexpr int row_of(int i) {
    return i / kRun * kRun * kApart + i % kRun;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
    const float* source = source_;
#pragma unroll
    for (int i = 0; i < kHeld; source += (row_of(i + 1) - row_of(i)) * operand_.row_stride, ++i)
      visit(i, source);
  }

  template <bool kIsTurned, int kPlanes, class Convert>
  __device__ __forceinline__ void store_as(char* target, Convert convert) const {
    const auto [row, own_chunk] = first_place();
    const unsigned first_line = kPairsRows ? row / 16 * 16 + row % 16 / 2 : row,
                   offset = first_line * kFedLineBytes + (own_chunk ^ first_line % 8) * 16;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      float values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        values[j] = kIsTurned ? held_[i / 4 * 4 + j].elements[i % 4] : held_[i].elements[j];
      Chunk chunks[2];
      convert(values, chunks);
      // A run starts on a line that is a multiple of its step, so its place in the swizzle is an XOR away.
      const int step = kPairsRows ? i % kRun / 2 : i % kRun,
                line = row_of(i) - i % kRun + step + kPairsRows * (i % 2) * 8;
      char* chunk = target + (offset ^ step * 16) + line * kFedLineBytes;
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane)
        chunks[plane].store(reinterpret_cast<uint32_t*>(chunk + plane * kRows * kFedLineBytes));
    }
  }

  const Operand& operand_;
  bool is_along_k_;
  bool is_across_;
  int rows_;
  unsigned place_;
  const float* source_;
  Quad held_[kHeld];
};

}  // namespace fusewright::sm90
