// Random calls of every operation on every described card, at sizes up to and far past the limits. Each must
// be planned or refused, and soon. The sanitizer stops at any integer overflow on the way.
#include <algorithm>
#include <cstdio>
#include <ctime>

#include "fake_gpu.h"
#include "fusewright/fusewright.h"
#include "harness.h"
#include "runtime/test_hooks.h"

using namespace fusewright;

namespace {

struct Dice {
  int64_t largest;
  DType dtype = static_cast<DType>(random_bits()() % 3);
  Precision precision = static_cast<Precision>(random_bits()() % 2);

  int64_t size() const {
    return random_size(random_bits()() % 2 ? std::min<int64_t>(largest, 300) : largest);
  }
  int64_t small(int limit) const { return random_bits()() % 8 ? random_size(limit) : size(); }
  Tensor tensor(std::initializer_list<int64_t> sizes) const { return fake_tensor(sizes, dtype); }
};

// Wraps round where the result is too large for any tensor.
int64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) { return static_cast<int64_t>(a * b + c); }

// `draw(dice, ask)` calls `ask` with argument structs.
template <class Draw>
void sweep(Draw draw) {
  for (int trial = 0; trial < 12'000; ++trial) {
    fake_device = kDevices[std::min(trial % 5, 3)];
    const int64_t largest = int64_t{1} << (trial % 3 == 0 ? 7 : trial % 3 == 1 ? 24 : 62);
    draw(Dice{largest}, [&](const auto& args) {
      const auto start = std::clock();
      Plan plan;
      TestHooks hooks{.candidate = static_cast<uint32_t>(trial % 21 == 0 ? trial : 0)};
      const Status status = query(args, Context{.reserved = &hooks}, plan);
      if (!status.ok()) std::puts(status.message);
      CHECK(status.ok() || (largest > 1 << 7 && status.code == StatusCode::kInvalidArgument));
      CHECK(plan.workspace_bytes < uint64_t{1} << 56 && std::clock() - start < CLOCKS_PER_SEC);
    });
  }
}

}  // namespace

TEST(activations_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const Tensor x = dice.tensor({dice.size(), dice.size(), dice.size()});
    ask(ActivationArgs{.input = x, .output = x, .up = x});
    ask(ActivationBackwardArgs{.grad_output = x, .input = x, .grad_input = x});
  });
}

TEST(products_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const int64_t batch = dice.small(2), m = dice.size(), n = dice.size(), k = dice.size();
    const Tensor x = dice.tensor({m, k}), weight = dice.tensor({n, k}), y = dice.tensor({m, n});
    ask(MatmulArgs{.precision = dice.precision,
                   .a = dice.tensor({batch, m, k}),
                   .b = dice.tensor({batch, k, n}),
                   .output = dice.tensor({batch, m, n})});
    ask(LinearArgs{.precision = dice.precision, .input = x, .weight = weight, .output = y});
    ask(GatedLinearArgs{
        .precision = dice.precision, .input = x, .gate_weight = weight, .up_weight = weight, .output = y});
    ask(EpilogueBackwardArgs{.grad_output = y, .grad_bias = dice.tensor({n})});
  });
}

TEST(norms_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const int64_t samples = dice.size(), groups = dice.size(),
                  channels = multiply_add(groups, dice.size(), 0);
    Tensor x = dice.tensor({samples, channels, dice.size()});
    if (random_bits()() % 2) x.strides[1] = 1, x.strides[2] = channels;
    const Tensor saved = fake_tensor({samples, groups, kGroupNormSavedValues});
    ask(GroupNormArgs{.num_groups = groups, .input = x, .output = x, .saved = saved});
    ask(GroupNormBackwardArgs{
        .num_groups = groups, .input = x, .saved = saved, .grad_output = x, .grad_input = x});
  });
}

TEST(convolutions_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const int64_t samples = dice.size(), groups = dice.small(1), inputs = dice.size(), outputs = dice.size();
    const int64_t height = dice.size(), width = dice.size(), kernel = dice.small(5), stride = dice.small(4),
                  dilation = dice.small(1);
    const auto extent = [&](int64_t size) {
      return multiply_add(size - 1, stride, multiply_add(kernel - 1, dilation, 1));
    };
    const int64_t all_inputs = multiply_add(groups, inputs, 0),
                  all_outputs = multiply_add(groups, outputs, 0);
    const Tensor x = dice.tensor({samples, all_inputs, height, width}),
                 weight = dice.tensor({all_inputs, outputs, kernel, kernel}),
                 y = dice.tensor({samples, all_outputs, extent(height), extent(width)});
    const auto with_geometry = [&](auto args) {
      args.precision = dice.precision, args.groups = groups, args.input = x, args.weight = weight;
      args.stride[0] = args.stride[1] = stride, args.dilation[0] = args.dilation[1] = dilation;
      return args;
    };
    ask(with_geometry(ConvTranspose2dArgs{.output = y}));
    ask(with_geometry(ConvTranspose2dGroupNormArgs{.num_groups = outputs, .output = y}));
    ConvTranspose2dBackwardArgs backward{
        .grad_output = y, .grad_input = x, .grad_weight = weight, .grad_bias = dice.tensor({all_outputs})};
    if (dice.largest > 1 << 7 || kernel <= 5) ask(with_geometry(backward));

    // The ordinary convolution with the same weight leads back.
    const ConvGeometry back{.groups = groups, .stride = {stride, stride}, .dilation = {dilation, dilation}};
    ask(ConvArgs{.precision = dice.precision, .geometry = back, .input = y, .weight = weight, .output = x});
    ask(ConvGroupNormArgs{.geometry = back, .num_groups = inputs, .input = y, .weight = weight, .output = x});
    if (dice.largest > 1 << 7 || kernel <= 5)
      ask(ConvBackwardArgs{.geometry = back,
                           .input = y,
                           .weight = weight,
                           .grad_output = x,
                           .grad_input = y,
                           .grad_weight = weight});
  });
}

TEST(recurrences_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const int64_t steps = dice.size(), batch = dice.size(), features = dice.size(), width = dice.size();
    const RnnKind kind = static_cast<RnnKind>(random_bits()() % 3);
    const int64_t rows = multiply_add(kind == RnnKind::kElman ? 1 : kind == RnnKind::kLstm ? 4 : 3, width, 0);
    const RnnWeights weights{dice.tensor({rows, features}), dice.tensor({rows, width}), dice.tensor({rows})};
    const Tensor x = dice.tensor({steps, batch, features}), y = dice.tensor({steps, batch, width}),
                 saved = kind == RnnKind::kElman
                             ? Tensor{}
                             : dice.tensor({steps, batch, multiply_add(kRnnSavedValues, width, 0)});
    ask(RnnArgs{.precision = dice.precision, .input = x, .forward = weights, .output = y, .kind = kind});
    ask(RnnBackwardArgs{.precision = dice.precision,
                        .input = x,
                        .forward = weights,
                        .output = y,
                        .grad_output = y,
                        .grad_input = x,
                        .grad_forward = weights,
                        .saved = saved,
                        .kind = kind});
    if (kind != RnnKind::kElman) return;
    ask(RnnCellArgs{.precision = dice.precision,
                    .input = dice.tensor({batch, features}),
                    .hidden = dice.tensor({batch, width}),
                    .weight_ih = weights.weight_ih,
                    .weight_hh = weights.weight_hh,
                    .new_hidden = dice.tensor({batch, width})});
  });
}

TEST(attention_of_any_size) {
  sweep([](const Dice& dice, auto ask) {
    const int64_t samples = dice.size(), families = dice.small(16),
                  heads = multiply_add(families, dice.small(4), 0);
    const int64_t queries = dice.size(), keys = dice.size(), width = random_size(kMaxHeadSize);
    const bool is_causal = random_bits()() % 2;
    const Tensor q = fake_tensor({samples, heads, queries, width}),
                 k = fake_tensor({samples, families, keys, width}),
                 saved = fake_tensor({samples, heads, queries, kAttentionSavedValues});
    ask(AttentionArgs{.is_causal = is_causal, .query = q, .key = k, .value = k, .output = q, .saved = saved});
    ask(AttentionBackwardArgs{.is_causal = is_causal,
                              .query = q,
                              .key = k,
                              .value = k,
                              .output = q,
                              .saved = saved,
                              .grad_output = q,
                              .grad_query = q,
                              .grad_key = k,
                              .grad_value = k});
  });
}
