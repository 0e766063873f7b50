// A call that has been planned, and each thread's cache of them.
#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "planner/stock.h"

namespace fusewright {

class Execution;

struct Prepared {
  std::string signature;  // all that it depends on
  std::size_t workspace_bytes = 0;
  const char* route = "";
  Estimate estimate;
  Stock stock;
  const char* stock_advantage = "";
  std::vector<std::any> plans;  // in the order in which the call chooses them
  bool is_abridged = false;     // then some are missing, and are chosen anew on each run
  std::optional<Work> forced;
};

using Enqueue = std::function<void(Execution&)>;

// Rehearses a call. Each of its candidates has a number, by which it can be forced; 0 leaves the choice to
// the estimates. Consecutive numbers take the routes in turn, so any number will do.
Prepared prepare(const Enqueue& enqueue, const Stock& stock, const Device& device, uint32_t number);

// Every way to run it, under its least number.
std::vector<std::pair<uint32_t, Prepared>> prepare_all(const Enqueue& enqueue, const Device& device);

// The calling thread's entry for a signature, which is null if that is new.
std::shared_ptr<const Prepared>& cached(const std::string& signature);

}  // namespace fusewright
