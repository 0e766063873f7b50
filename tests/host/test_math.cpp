#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "harness.h"
#include "math/activation.h"
#include "math/moments.h"

using namespace fusewright;

namespace {

constexpr Activation kActivations[] = {Activation::kNone,    Activation::kGelu,     Activation::kGeluTanh,
                                       Activation::kSilu,    Activation::kRelu,     Activation::kTanh,
                                       Activation::kSigmoid, Activation::kLeakyRelu};

double reference(Activation activation, double x) {
  switch (activation) {
    case Activation::kGelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kLeakyRelu: return x > 0 ? x : x * kDefaultNegativeSlope;
    case Activation::kTanh: return std::tanh(x);
    case Activation::kSigmoid: return 1 / (1 + std::exp(-x));
    default: return x;
  }
}

}  // namespace

TEST(activations_and_slopes_match_float64) {
  for (const Activation activation : kActivations) {
    dispatch_activation<true>(activation, [&](auto function) {
      for (float x = -20.0005f; x < 20; x += 0.001f) {
        const double expected = reference(activation, x);
        CHECK(std::abs(function.value(x) - expected) <= 0x1p-21 * std::abs(expected) + 0x1p-26 * std::abs(x));
        const double slope = (reference(activation, x + 1e-7) - reference(activation, x - 1e-7)) / 2e-7;
        CHECK(std::abs(function.slope(x) - slope) <= 0x1p-19);
      }
    });
  }
}

TEST(activations_survive_the_ends_of_the_range) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Activation activation : kActivations) {
    dispatch_activation<false>(activation, [&](auto function) {
      for (const float x : {200.0f, -200.0f, 3e38f, -3e38f, kInfinity, -kInfinity, std::nanf("")}) {
        const auto expected = static_cast<float>(reference(activation, x));
        CHECK(function.value(x) == expected || (std::isnan(expected) && std::isnan(function.value(x))));
        CHECK(!std::isfinite(x) || std::isfinite(function.slope(x)));
      }
    });
  }
}

TEST(moments_do_not_cancel) {
  std::normal_distribution<float> noise(100.0f, 0.01f);
  constexpr int kBatches = 1000, kBatch = 16;
  std::vector<Moments> parts;
  double sum = 0, squares = 0;
  for (int i = 0; i < kBatches; ++i) {
    RunningMoments running;
    for (int count = 1; count <= kBatch; ++count) {
      const float value = noise(random_bits());
      sum += value - 100.0, squares += (value - 100.0) * (value - 100.0);
      if (count == 1) running.pivot = value;
      running.add(value);
    }
    parts.push_back(running.finish(kBatch));
  }
  const Moments moments =
      combine([&](auto visit) { std::ranges::for_each(parts, visit); }, [](float&, float&) {});
  const double mean = sum / (kBatches * kBatch), variance = squares / (kBatches * kBatch) - mean * mean;
  CHECK(std::abs(moments.mean_high - 100.0 + moments.mean_low - mean) < 1e-8);
  CHECK(std::abs(moments.squared_deviations / moments.count / variance - 1) < 2e-6);
}

TEST(a_divisor_divides_exactly) {
  for (int trial = 0; trial < 200'000; ++trial) {
    const auto divisor = static_cast<uint32_t>(random_size(INT32_MAX));
    const uint32_t multiple = random_bits()() % INT32_MAX / divisor * divisor;
    for (const uint32_t dividend : {0u, multiple, std::max(multiple, 1u) - 1, uint32_t{INT32_MAX}})
      CHECK(Divisor(divisor).quotient(dividend) == dividend / divisor);
  }
}
