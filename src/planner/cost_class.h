// Kept out of the headers that kernels include, so that new figures rebuild only the planners.
#pragma once

#include <algorithm>

#include "block/operand.h"
#include "planner/estimate.h"

namespace fusewright {

enum class CostClass : int {
#define COST(name, ...) name,
#include "planner/costs.inc"
#undef COST
};

// Neighbours that end alike are in the order of Arithmetic.
inline CostClass by_arithmetic(CostClass first, Arithmetic arithmetic) {
  return CostClass(static_cast<int>(first) + std::min(static_cast<int>(arithmetic), 2));
}

}  // namespace fusewright
