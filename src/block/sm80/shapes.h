// Block tiles of the portable main loop.
#pragma once

#include "block/operand.h"
#include "runtime/device.h"

namespace fusewright::sm80 {

inline constexpr int kThreads = 256;

// A pipeline stage covers this much of K, whatever the type.
inline constexpr int kStageDepthBytes = 128;

struct TileShape {
  int m;
  int n;
  int warps_m;  // the eight warps form a warps_m x (8 / warps_m) grid
  int stages;

  constexpr int shared_bytes() const { return stages * (m + n) * kStageDepthBytes; }
  // Split float32 needs about twice the registers of the others on the tiles of 128 rows.
  constexpr int blocks_by_registers(Arithmetic arithmetic) const {
    return arithmetic == Arithmetic::kSplitFloat32 && m == 128 ? 1 : 2;
  }
  constexpr int resident(Arithmetic arithmetic, const Device& device) const {
    return resident_blocks(device, shared_bytes(), blocks_by_registers(arithmetic));
  }
  constexpr bool operator==(const TileShape&) const = default;
};

// All fit the 99 KB that a block gets on sm_86, sm_89 and sm_120.
inline constexpr TileShape kLargeTile{128, 128, 2, 3};
inline constexpr TileShape kNarrowTile{128, 64, 4, 3};
inline constexpr TileShape kThinTile{128, 32, 4, 4};
inline constexpr TileShape kSmallTile{64, 64, 2, 5};

// Kernels name their tile by this, because nvcc cannot give a __global__ template a struct argument.
enum class TileSize { kLarge, kNarrow, kThin, kSmall };

template <TileSize kSize>
inline constexpr TileShape kTileShape = kSize == TileSize::kLarge    ? kLargeTile
                                        : kSize == TileSize::kNarrow ? kNarrowTile
                                        : kSize == TileSize::kThin   ? kThinTile
                                                                     : kSmallTile;

}  // namespace fusewright::sm80
