// Settles a warp's suspect sums (guard.cuh) from the operands in device memory, if they are few.
//
// Most are sums of zeros that a small value merely lies near. So the small values are looked up first, in the
// zones that lost something, and a suspect that none of them meets is acquitted. The rest are worked out
// again by plain FMAs. Everything here is called by whole warps.
#pragma once

#include "block/sm90/split/guard.cuh"

namespace fusewright::sm90 {

template <Precision kPrecision>
class Inquiry {
 public:
  __device__ __forceinline__ Inquiry(const Suspects& suspects, const Lines& rows, const Lines& columns,
                                     int depth)
      : suspects_(suspects), rows_(rows), columns_(columns), depth_(depth) {
    // A lane's columns ascend, two in every eight.
    const int left = columns.count - column_in_warp(lane_index(), 0),
              count = left <= 0 ? 0 : left / 8 * 2 + min(left % 8, 2);
    for_each_row([&](int row) {
      const bool exists = row_in_warp(lane_index(), row) < rows.count;
      const uint32_t existing = !exists ? 0 : count >= kLaneColumns ? ~0u : (1u << count) - 1;
      suspects_.certain[row] &= existing, suspects_.by_row[row] &= existing,
          suspects_.by_column[row] &= existing;
    });
  }

  __device__ __forceinline__ int count() const {
    return __reduce_add_sync(kAllLanes, __popc(suspects_.of_row(0)) + __popc(suspects_.of_row(1)));
  }

  // From about here on, the second route is faster.
  __device__ __forceinline__ bool has_too_many() const { return count() > kMostRedone; }

  // Stops when it has waited for device memory as often as redoing would have, or half a tile's time.
  __device__ __forceinline__ void acquit(const LineRange (&of_row)[2], const Guard<kPrecision>& guard,
                                         int end_of_zones, int zone_depth) {
    end_of_zones_ = end_of_zones, zone_depth_ = zone_depth;
    trips_left_ = min(count() * ceil_div(depth_, kInFlight * kWarpSize), 4 + depth_ / 128);
#pragma unroll 1
    while (trips_left_ > 0) {
      const uint32_t of_rows = __ballot_sync(kAllLanes, suspects_.by_row[0] | suspects_.by_row[1]),
                     by_column = suspects_.by_column[0] | suspects_.by_column[1],
                     of_columns = __ballot_sync(kAllLanes, by_column);
      if (!(of_rows | of_columns)) return;
      const int lane = __ffs(of_rows ? of_rows : of_columns) - 1;
      if (of_rows) {
        const int row = __shfl_sync(kAllLanes, suspects_.by_row[0] == 0, lane);
        const LineRange own = row ? of_row[1] : of_row[0];
        try_row(lane, row,
                {.unscale = __shfl_sync(kAllLanes, own.unscale, lane),
                 .marks = __shfl_sync(kAllLanes, own.marks, lane)});
      } else {
        const int column = __shfl_sync(kAllLanes, __ffs(by_column) - 1, lane);
        try_column(lane, column, guard.of_column(column_in_warp(lane, column)));
      }
    }
  }

  __device__ __forceinline__ void redo(float (&sums)[kLaneSums]) const {
    uint64_t left = uint64_t{suspects_.of_row(1)} << 32 | suspects_.of_row(0);
#pragma unroll 1
    while (const uint32_t lanes = __ballot_sync(kAllLanes, left != 0)) {
      const int lane = __ffs(lanes) - 1, bit = __shfl_sync(kAllLanes, __ffsll(left) - 1, lane);
      const float sum = dot(row_in_warp(lane, bit / 32), column_in_warp(lane, bit % 32));
      const int index = lane == lane_index() ? sum_index(bit / 32, bit % 32) : -1;
      if (index >= 0) left &= left - 1;
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums[i] = i == index ? sum : sums[i];
    }
  }

 private:
  static constexpr int kMostRedone = 16, kInFlight = 16;

  template <class Visit>
  __device__ __forceinline__ static void for_each_row(Visit visit) {
    visit(0), visit(1);
  }

  __device__ __forceinline__ void convict(int row, uint32_t columns) {
    suspects_.certain[row] |= columns, suspects_.by_row[row] &= ~columns,
        suspects_.by_column[row] &= ~columns;
  }

  // Calls `meet(k)` for each small value of a line, while it returns that suspects remain. Returns whether
  // that came to its end.
  template <class Meet>
  __device__ __forceinline__ bool for_each_small_value(const Lines& lines, int line, const LineRange& range,
                                                       Meet meet) {
    constexpr int kLoads = 8;
    const float limit = range.unscale * HalfSplit<kPrecision>::kSmall;
#pragma unroll 1
    for (uint32_t zones = range.lossy_zones(); zones != 0; zones &= zones - 1) {
      const int start = end_of_zones_ - __ffs(zones) * zone_depth_, end = min(start + zone_depth_, depth_);
#pragma unroll 1
      for (int first = max(start, 0); first < end; first += kLoads * kWarpSize) {
        if (--trips_left_ < 0) return false;
        float values[kLoads];
#pragma unroll
        for (int i = 0, k = first + lane_index(); i < kLoads; ++i, k += kWarpSize)
          values[i] = k < end ? lines.at(line, k) : 0.0f;
        uint32_t small = 0;
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          small |= uint32_t{values[i] != 0.0f && fabsf(values[i]) <= limit} << i;
#pragma unroll 1
        while (const uint32_t lanes = __ballot_sync(kAllLanes, small != 0)) {
          if (--trips_left_ < 0) return false;
          const int lane = __ffs(lanes) - 1, load = __shfl_sync(kAllLanes, __ffs(small) - 1, lane);
          if (lane == lane_index()) small &= small - 1;
          if (!__any_sync(kAllLanes, meet(first + load * kWarpSize + lane))) return true;
        }
      }
    }
    return true;
  }

  __device__ __forceinline__ void try_row(int lane, int row, const LineRange& range) {
    const auto is_tried = [&](int own) { return row_in_warp(lane_index(), own) == row_in_warp(lane, row); };
    const bool is_done = for_each_small_value(rows_, row_in_warp(lane, row), range, [&](int k) {
      float partners[4];  // each lane loads one column for each lane of a quad
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
        const int column = column_in_warp(owner, lane_index());
        partners[owner] = column < columns_.count ? columns_.at(column, k) : 0.0f;
      }
      uint32_t met = 0, remaining = 0;
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
        const uint32_t columns = __ballot_sync(kAllLanes, partners[owner] != 0.0f);
        if (owner == lane_index() % 4) met = columns;
      }
      for_each_row([&](int own) {
        if (is_tried(own)) convict(own, suspects_.by_row[own] & met), remaining = suspects_.by_row[own];
      });
      return remaining != 0;
    });
    for_each_row([&](int own) {
      if (is_done && is_tried(own)) suspects_.by_row[own] = 0;
    });
  }

  __device__ __forceinline__ void try_column(int lane, int column, const LineRange& range) {
    const uint32_t bit = uint32_t{lane_index() % 4 == lane % 4} << column;
    const bool is_done = for_each_small_value(columns_, column_in_warp(lane, column), range, [&](int k) {
      float partners[2];
      for_each_row([&](int row) {
        partners[row] = suspects_.by_column[row] & bit ? rows_.at(row_in_warp(lane_index(), row), k) : 0.0f;
      });
      for_each_row([&](int row) { convict(row, partners[row] != 0.0f ? bit : 0); });
      return ((suspects_.by_column[0] | suspects_.by_column[1]) & bit) != 0;
    });
    for_each_row([&](int row) { suspects_.by_column[row] &= is_done ? ~bit : ~0u; });
  }

  __device__ __forceinline__ float dot(int row, int column) const {
    const float *a = &rows_.at(row, lane_index()), *b = &columns_.at(column, lane_index());
    float sum = 0.0f;
#pragma unroll 1
    for (int first = lane_index(); first < depth_; first += kInFlight * kWarpSize) {
      float left[kInFlight], right[kInFlight], part = 0.0f;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool exists = first + i * kWarpSize < depth_;
        left[i] = exists ? *a : 0.0f, right[i] = exists ? *b : 0.0f;
        a += kWarpSize * rows_.operand.k_stride, b += kWarpSize * columns_.operand.k_stride;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) part = fmaf(left[i], right[i], part);
      sum += part;
    }
    return warp_sum(sum);
  }

  Suspects suspects_;
  const Lines rows_;
  const Lines columns_;
  int depth_;
  int end_of_zones_;
  int zone_depth_;
  int trips_left_;
};

}  // namespace fusewright::sm90
