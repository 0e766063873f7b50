#include "planner/prepared.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "planner/cost_class.h"
#include "runtime/execution.h"

namespace fusewright {
namespace {

// A call this short waits for the host, which has less to do for us than for stock. So any gain will do.
constexpr double kHostBoundMicroseconds = 8;

Prepared rehearse(const Enqueue& enqueue, Device device, const Steering& steering) {
  Prepared prepared;
  if (steering.forced) prepared.forced = *steering.forced;
  device.steering = steering;
  Execution rehearsal = Execution::rehearsal(device, prepared);
  enqueue(rehearsal);
  prepared.workspace_bytes = rehearsal.workspace_bytes(), prepared.route = rehearsal.route();
  return prepared;
}

// Grouped by route.
std::vector<std::vector<Prepared>> candidates_of(const Enqueue& enqueue, const Device& device) {
  std::vector<Work> seen;
  std::vector<std::vector<Prepared>> routes{{rehearse(enqueue, device, {.seen = &seen})}};
  for (const Work& work : seen) {
    Prepared prepared = rehearse(enqueue, device, {.forced = &work});
    auto route = std::ranges::find_if(
        routes, [&](const auto& others) { return std::strcmp(others[0].route, prepared.route) == 0; });
    if (route == routes.end()) route = routes.emplace(route);
    if (std::ranges::none_of(
            *route, [&](const Prepared& other) { return other.estimate.terms == prepared.estimate.terms; }))
      route->push_back(std::move(prepared));
  }
  return routes;
}

}  // namespace

Prepared prepare(const Enqueue& enqueue, const Stock& stock, const Device& device, uint32_t number) {
  Prepared prepared;
  if (number == 0) {
    prepared = rehearse(enqueue, device, {});
  } else {
    auto routes = candidates_of(enqueue, device);
    auto& route = routes[(number - 1) % routes.size()];
    prepared = std::move(route[(number - 1) / routes.size() % route.size()]);
  }
  Choice<const char*> choice;
  const double gain = prepared.estimate.microseconds < kHostBoundMicroseconds ? 1 : kLeastExpectedGain;
  if (stock && number == 0) choice.offer(stock->plan, stock->estimate * (1 / gain));
  choice.offer("", prepared.estimate);
  prepared.stock = stock, prepared.stock_advantage = choice->plan;
  return prepared;
}

std::vector<std::pair<uint32_t, Prepared>> prepare_all(const Enqueue& enqueue, const Device& device) {
  std::vector<std::pair<uint32_t, Prepared>> all;
  auto routes = candidates_of(enqueue, device);
  for (std::size_t route = 0; route < routes.size(); ++route) {
    for (std::size_t i = 0; i < routes[route].size(); ++i)
      all.emplace_back(1 + route + i * routes.size(), std::move(routes[route][i]));
  }
  return all;
}

std::shared_ptr<const Prepared>& cached(const std::string& signature) {
  constexpr std::size_t kMostEntries = 4096;
  thread_local std::unordered_map<std::string, std::shared_ptr<const Prepared>> cache;
  if (const auto found = cache.find(signature); found != cache.end()) return found->second;
  if (cache.size() == kMostEntries) cache.clear();
  return cache[signature];
}

}  // namespace fusewright
