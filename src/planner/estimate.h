// What a plan asks of the card, and how long that is expected to take.
#pragma once

#include <array>
#include <vector>

#include "runtime/device.h"

namespace fusewright {

enum class CostClass : int;  // a kernel or a pass that has figures of its own: see cost_class.h

// One launch.
struct Work {
  CostClass kernel;
  int64_t blocks;
  int resident = 1;  // blocks that share an SM
  int cluster = 1;   // blocks that work together

  // Of one block.
  double steps;  // that each wait for memory
  double products;
  double bytes;
  double awkward_bytes;  // those of them that do not come in whole, aligned lines, weighted by how far off
  double outputs;
  bool is_ragged;  // whether outputs are stored one by one
  bool activates;

  double memory_bytes;  // of the whole launch

  bool operator==(const Work&) const = default;
};

// What the figures of a class are multiplied by, in their order, and then the memory's.
using Amounts = std::array<double, 11>;

struct Term {
  CostClass kernel;
  double count;
  Amounts amounts;

  bool operator==(const Term&) const = default;
};

struct Estimate {
  double microseconds = 0;
  std::vector<Term> terms;  // of that sum, for the fitter
  int favour = 0;           // how closely it matches a forced candidate

  Estimate& operator+=(const Estimate& other);
  Estimate operator+(const Estimate& other) const { return Estimate(*this) += other; }
  Estimate operator*(double count) const;
  bool operator<(const Estimate& other) const {
    return favour != other.favour ? favour > other.favour : microseconds < other.microseconds;
  }
};

// A start-up time, plus a soft maximum of a block's latency, an SM's throughput and the memory's.
Estimate estimate(const Work& work, const Device& device);

// For a pass that the whole card shares, and that offers no choice. It is free if it has nothing to do.
Estimate estimate_pass(CostClass pass, double bytes, double outputs = 0);

const char* name_of(CostClass kernel);

}  // namespace fusewright
