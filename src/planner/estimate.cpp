// tools/fit_costs.py has the same formula.
#include <algorithm>
#include <cmath>

#include "planner/cost_class.h"
#include "planner/stock.h"

namespace fusewright {
namespace {

struct Cost {
  const char* name;
  // Microseconds of latency.
  double startup, meeting, block, step;
  // Microseconds of one SM, for a million.
  double products, bytes, awkward_bytes, outputs, ragged_outputs, activations;
  // The limits add up at 1. The higher this is, the more the largest alone decides.
  double overlap;
};

constexpr Cost kCosts[] = {
#define COST(name, ...) {#name, __VA_ARGS__},
#include "planner/costs.inc"
#undef COST
};

constexpr const Cost& cost_of(CostClass kernel) { return kCosts[static_cast<int>(kernel)]; }

Estimate estimate_of(CostClass kernel, const Amounts& amounts) {
  const Cost& cost = cost_of(kernel);
  const auto& [starts, meetings, waves, steps, products, bytes, awkward_bytes, outputs, ragged_outputs,
               activations, memory_bytes] = amounts;
  const double limits[] = {waves * cost.block + steps * cost.step,
                           products * cost.products + bytes * cost.bytes +
                               awkward_bytes * cost.awkward_bytes + outputs * cost.outputs +
                               ragged_outputs * cost.ragged_outputs + activations * cost.activations,
                           memory_bytes * cost_of(CostClass::kMemory).bytes};
  const double fixed = starts * cost.startup + meetings * cost.meeting;
  if (cost.overlap == 1) return {fixed + limits[0] + limits[1] + limits[2], {{kernel, 1, amounts}}};
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, cost.overlap);
  return {fixed + std::pow(sum, 1 / cost.overlap), {{kernel, 1, amounts}}};
}

}  // namespace

Estimate& Estimate::operator+=(const Estimate& other) {
  microseconds += other.microseconds, favour = std::max(favour, other.favour);
  terms.insert(terms.end(), other.terms.begin(), other.terms.end());
  return *this;
}

Estimate Estimate::operator*(double count) const {
  Estimate result = *this;
  result.microseconds *= count;
  for (Term& term : result.terms) term.count *= count;
  return result;
}

Estimate estimate(const Work& work, const Device& device) {
  const int64_t places =
      work.cluster == 1 ? device.multiprocessors : clusters_at_once(device, work.cluster) * work.cluster;
  const int64_t of_sm = ceil_div(work.blocks, places);
  const double waves = ceil_div(of_sm, work.resident), millions = of_sm * 1e-6,
               outputs = millions * work.outputs;
  Estimate result = estimate_of(
      work.kernel, {1, (work.cluster > 1) * waves, waves, waves * work.steps, millions * work.products,
                    millions * work.bytes, millions * work.awkward_bytes, outputs, work.is_ragged * outputs,
                    work.activates * outputs, work.memory_bytes * 1e-6});
  const auto& [forced, seen] = device.steering;
  if (forced) result.favour = (forced->kernel == work.kernel) + (*forced == work);
  if (seen && std::ranges::find(*seen, work) == seen->end()) seen->push_back(work);
  return result;
}

Estimate estimate_pass(CostClass pass, double bytes, double outputs) {
  return bytes + outputs > 0 ? estimate_of(pass, {1, 0, 0, 0, 0, bytes * 1e-6, 0, outputs * 1e-6})
                             : Estimate{};
}

bool is_timed(const Device& device) { return device.capability == TIMED_CAPABILITY; }

const char* name_of(CostClass kernel) { return cost_of(kernel).name; }

}  // namespace fusewright
