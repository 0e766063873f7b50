// Settles a warp's suspect sums (guard.cuh) from the operands in device memory, if they are few.
//
// A sum that is small by chance is acquitted by the magnitudes of a few of its terms. One that is zero is
// acquitted if no small value meets anything but zeros in it, so the small values are looked up, in the zones
// that lost something. The rest are worked out again by plain FMAs. Everything here is called by whole warps.
#pragma once

#include "block/sm90/split/guard.cuh"

namespace fusewright::sm90 {

template <Precision kPrecision>
class Inquiry {
 public:
  // The zones count back from `end_of_zones`.
  __device__ __forceinline__ Inquiry(const Suspects& suspects, const Lines& rows, const Lines& columns,
                                     int depth, int end_of_zones, int zone_depth)
      : suspects_(suspects),
        rows_(rows),
        columns_(columns),
        depth_(depth),
        end_of_zones_(end_of_zones),
        zone_depth_(zone_depth) {
    // A lane's columns ascend, two in every eight.
    const int left = columns.count - column_in_warp(lane_, 0),
              count = left <= 0 ? 0 : left / 8 * 2 + min(left % 8, 2);
    for_each_row([&](int row) {
      const bool exists = row_in_warp(lane_, row) < rows.count;
      const uint32_t existing = !exists ? 0 : count >= kLaneColumns ? ~0u : (1u << count) - 1;
      suspects_.certain[row] &= existing, suspects_.unproven[row] &= existing;
      suspects_.by_row[row] &= existing, suspects_.by_column[row] &= existing;
    });
  }

  __device__ __forceinline__ int count() const { return count(suspects_.of_row(0), suspects_.of_row(1)); }

  // From about here on, the second route is faster.
  __device__ __forceinline__ bool has_too_many() const { return count() > kMostRedone; }

  // Gives up once that is hopeless, or has taken about half a tile's time.
  __device__ __forceinline__ void acquit(const LineRange (&of_row)[2], const Guard<kPrecision>& guard) {
    trips_left_ = 8 + depth_ / 128;
    if (count(suspects_.unproven[0], suspects_.unproven[1]) > trips_left_) return;
#pragma unroll 1
    while (trips_left_ > 0 && count(suspects_.certain[0], suspects_.certain[1]) <= kMostRedone) {
      const auto range_of_row = [&](int lane, int row) {
        const LineRange own = row ? of_row[1] : of_row[0];
        return LineRange{__shfl_sync(kAllLanes, own.unscale, lane), __shfl_sync(kAllLanes, own.loss, lane),
                         __shfl_sync(kAllLanes, own.marks, lane)};
      };
      if (const Place sum = first_of(suspects_.unproven); sum.exists()) {
        try_sum(sum, range_of_row(sum.lane, sum.row), guard.of_column(column_in_warp(sum.lane, sum.column)));
      } else if (const Place sum = first_of(suspects_.by_row); sum.exists()) {
        try_row(sum.lane, sum.row, range_of_row(sum.lane, sum.row));
      } else if (const Place sum = first_of(suspects_.by_column); sum.exists()) {
        try_column(sum.lane, sum.column, guard.of_column(column_in_warp(sum.lane, sum.column)));
      } else {
        return;
      }
    }
  }

  __device__ __forceinline__ void redo(float (&sums)[kLaneSums]) const {
    uint32_t left[2] = {suspects_.of_row(0), suspects_.of_row(1)};
#pragma unroll 1
    for (Place place = first_of(left); place.exists(); place = first_of(left)) {
      const float sum = dot<kInFlight>(place, 0, depth_, [](float value) { return value; });
      const int index = place.lane == lane_ ? sum_index(place.row, place.column) : -1;
      for_each_row([&](int row) { left[row] &= ~place.bit_in(row); });
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums[i] = i == index ? sum : sums[i];
    }
  }

 private:
  static constexpr int kMostRedone = 4, kInFlight = 16;

  // Of one sum.
  struct Place {
    int lane;
    int row;
    int column;

    __device__ __forceinline__ bool exists() const { return lane >= 0; }
    __device__ __forceinline__ uint32_t bit_in(int own_row) const {
      return uint32_t{lane == lane_index() && row == own_row} << column;
    }
  };

  __device__ __forceinline__ static Place first_of(const uint32_t (&bits)[2]) {
    const int lane = __ffs(__ballot_sync(kAllLanes, bits[0] | bits[1])) - 1;
    const int bit = __shfl_sync(kAllLanes, __ffsll(uint64_t{bits[1]} << 32 | bits[0]) - 1, lane);
    return {lane, bit >> 5, bit & 31};
  }

  __device__ __forceinline__ static int count(uint32_t first, uint32_t second) {
    return __reduce_add_sync(kAllLanes, __popc(first) + __popc(second));
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_row(Visit visit) {
    visit(0), visit(1);
  }

  __device__ __forceinline__ int start_of(int zone) const { return max(end_of(zone) - zone_depth_, 0); }
  __device__ __forceinline__ int end_of(int zone) const { return end_of_zones_ - zone * zone_depth_; }

  // Adds up magnitudes where the line that lost more has its largest value.
  __device__ __forceinline__ void try_sum(const Place& sum, const LineRange& a, const LineRange& b) {
    const float for_a = Guard<kPrecision>::needed_for(a, b), for_b = Guard<kPrecision>::needed_for(b, a);
    const int zone = for_a > for_b ? a.peak_zone() : b.peak_zone();
    const float shown = dot<kInFlight / 2>(sum, start_of(zone), min(end_of(zone), depth_),
                                           [](float value) { return fabsf(value); });
    --trips_left_;
    for_each_row([&](int row) {
      suspects_.unproven[row] &= ~sum.bit_in(row);
      if (!(shown > for_a + for_b)) suspects_.certain[row] |= sum.bit_in(row);
    });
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
      const int zone = __ffs(zones) - 1, end = min(end_of(zone), depth_);
#pragma unroll 1
      for (int first = start_of(zone); first < end; first += kLoads * kWarpSize) {
        if (--trips_left_ < 0) return false;
        float values[kLoads];
#pragma unroll
        for (int i = 0, k = first + lane_; i < kLoads; ++i, k += kWarpSize)
          values[i] = k < end ? lines.at(line, k) : 0.0f;
        uint32_t small = 0;
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          small |= uint32_t{values[i] != 0.0f && fabsf(values[i]) <= limit} << i;
#pragma unroll 1
        while (const uint32_t lanes = __ballot_sync(kAllLanes, small != 0)) {
          if (--trips_left_ < 0) return false;
          const int lane = __ffs(lanes) - 1, load = __shfl_sync(kAllLanes, __ffs(small) - 1, lane);
          if (lane == lane_) small &= small - 1;
          if (!__any_sync(kAllLanes, meet(first + load * kWarpSize + lane))) return true;
        }
      }
    }
    return true;
  }

  __device__ __forceinline__ void try_row(int lane, int row, const LineRange& range) {
    const auto is_tried = [&](int own) { return row_in_warp(lane_, own) == row_in_warp(lane, row); };
    const bool is_done = for_each_small_value(rows_, row_in_warp(lane, row), range, [&](int k) {
      float partners[4];  // each lane loads one column for each lane of a quad
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
        const int column = column_in_warp(owner, lane_);
        partners[owner] = column < columns_.count ? columns_.at(column, k) : 0.0f;
      }
      uint32_t met = 0, remaining = 0;
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
        const uint32_t columns = __ballot_sync(kAllLanes, partners[owner] != 0.0f);
        if (owner == lane_ % 4) met = columns;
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
    const uint32_t bit = uint32_t{lane_ % 4 == lane % 4} << column;
    const bool is_done = for_each_small_value(columns_, column_in_warp(lane, column), range, [&](int k) {
      float partners[2];
      for_each_row([&](int row) {
        partners[row] = suspects_.by_column[row] & bit ? rows_.at(row_in_warp(lane_, row), k) : 0.0f;
      });
      for_each_row([&](int row) { convict(row, partners[row] != 0.0f ? bit : 0); });
      return ((suspects_.by_column[0] | suspects_.by_column[1]) & bit) != 0;
    });
    for_each_row([&](int row) { suspects_.by_column[row] &= is_done ? ~bit : ~0u; });
  }

  // Of `change(value)` over a stretch of K.
  template <int kLoads, class Change>
  __device__ __forceinline__ float dot(const Place& place, int start, int end, Change change) const {
    const float *a = &rows_.at(row_in_warp(place.lane, place.row), start + lane_),
                *b = &columns_.at(column_in_warp(place.lane, place.column), start + lane_);
    float sum = 0.0f;
#pragma unroll 1
    for (int first = start + lane_; first < end; first += kLoads * kWarpSize) {
      float left[kLoads], right[kLoads], part = 0.0f;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool exists = first + i * kWarpSize < end;
        left[i] = exists ? *a : 0.0f, right[i] = exists ? *b : 0.0f;
        a += kWarpSize * rows_.operand.k_stride, b += kWarpSize * columns_.operand.k_stride;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) part = fmaf(change(left[i]), change(right[i]), part);
      sum += part;
    }
    return warp_sum(sum);
  }

  const int lane_ =
      fresh_thread_index() & (kWarpSize - 1);  // so that nothing waits in the main loop's registers
  Suspects suspects_;
  const Lines rows_;
  const Lines columns_;
  int depth_;
  int end_of_zones_;
  int zone_depth_;
  int trips_left_;
};

}  // namespace fusewright::sm90
