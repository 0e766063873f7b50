// PyTorch's own operations as a candidate. The library only estimates them; running them is the caller's
// part.
#pragma once

#include <optional>

#include "planner/choice.h"

namespace fusewright {

// Both estimates are off by a tenth or more, and a loss costs more trust than a gain earns.
inline constexpr double kLeastExpectedGain = 1.15;

// Its plan is the reason to give if it wins.
using Stock = std::optional<Candidate<const char*>>;

inline Stock stock_in_any_case(const char* reason) { return {{reason, {}}}; }

// Families that can lose have overloads.
template <class Problem>
Stock stock_of(const Problem&, const Device&) {
  return std::nullopt;
}

// Whether costs.inc was fitted on a card of this kind. Elsewhere it ranks only our own kernels, and those run
// where the datasheet makes them a clear win.
bool is_timed(const Device& device);

// Below this many multiply-adds, latency decides, whichever the card.
inline constexpr double kLatencyBoundProducts = 1e8;

// Whether three TF32 products beat plain float32, by the datasheet.
inline bool has_fast_tf32(const Device& device) { return device.capability == 80 || device.capability == 90; }

}  // namespace fusewright
