// The public C++ calls: validation, workspaces and struct sizes.
#include <cstdio>
#include <cstring>

#include "fake_gpu.h"
#include "fusewright/fusewright.h"
#include "harness.h"
#include "runtime/unsupported.h"

using namespace fusewright;

namespace {

// The arguments are accepted as they are, and refused without a launch after each change.
template <class Args>
struct Refusals {
  Refusals(Status (*call)(const Args&, const Context&), const Args& valid) : call(call), valid(valid) {
    Plan plan;
    CHECK(query(valid, Context{}, plan).ok());
  }

  template <class Change>
  Refusals& after(Change change, const char* message) {
    Args args = valid;
    change(args);
    const Status status = call(args, Context{});
    std::puts(status.message);
    CHECK(status.code == StatusCode::kInvalidArgument && std::strstr(status.message, message) &&
          fake_launches == 0);
    return *this;
  }

  Status (*call)(const Args&, const Context&);
  Args valid;
};

LinearArgs long_sum() {
  return {.input = fake_tensor({40, 100'000}),
          .weight = fake_tensor({24, 100'000}),
          .output = fake_tensor({40, 24})};
}

}  // namespace

TEST(malformed_tensors_are_refused) {
  Refusals(activate, {.input = fake_tensor({4, 5}), .output = fake_tensor({4, 5})})
      .after([](auto& a) { a.input = {}; }, "activate: input is missing")
      .after([](auto& a) { a.input.data = nullptr; }, "input has no data")
      .after([](auto& a) { a.input.data = static_cast<char*>(a.input.data) + 1; }, "not aligned")
      .after([](auto& a) { a.input.rank = 9; }, "the limit is 8")
      .after([](auto& a) { a.input.strides[0] = -1; }, "negative")
      .after([](auto& a) { a.input = fake_tensor({int64_t{1} << 40, int64_t{1} << 40}); }, "too large")
      .after([](auto& a) { a.input.dtype = DType{7}; }, "unknown type")
      .after([](auto& a) { a.output.dtype = DType::kFloat16; }, "output is float16, but input is float32")
      .after([](auto& a) { a.output.strides[0] = 0; }, "stride of 0")
      .after([](auto& a) { a.activation = Activation{99}; }, "unknown activation")
      .after([](auto& a) { a.struct_size -= 8; }, "recompile")
      .after([](auto& a) { a.struct_size += 8; }, "recompile");
}

TEST(mismatched_gradients_are_refused) {
  const Tensor x = fake_tensor({2, 6, 5, 5});
  Refusals(activate_backward, {.grad_output = x, .input = x, .grad_input = x})
      .after([&](auto& a) { a.up = x; }, "grad_up is missing")
      .after([](auto& a) { a.grad_output.sizes[0] = 1; }, "grad_output must have shape");
  Refusals(group_norm_backward, {.num_groups = 3,
                                 .input = x,
                                 .saved = fake_tensor({2, 3, kGroupNormSavedValues}),
                                 .grad_output = x,
                                 .grad_input = x})
      .after([](auto& a) { a.saved = {}; }, "saved is missing")
      .after([](auto& a) { a.num_groups = 2; }, "saved must have shape")
      .after([](auto& a) { a.saved.dtype = DType::kFloat16; }, "saved must be float32")
      .after([](auto& a) { a.grad_input.strides[0] *= 2; }, "laid out as input")
      .after([](auto& a) { a.grad_weight = fake_tensor({5}); }, "grad_weight must have shape");
  Refusals(conv_transpose2d_backward,
           {.input = x, .weight = fake_tensor({6, 4, 2, 2}), .grad_output = fake_tensor({2, 4, 6, 6})})
      .after([](auto& a) { a.stride[0] = 2; }, "grad_output must have shape")
      .after([](auto& a) { a.grad_bias = fake_tensor({6}); }, "grad_bias must have shape");
}

TEST(a_fused_block_needs_little_memory_beside_its_output) {
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t samples = 1 + random_size(200), channels = random_size(200), outputs = 4 * random_size(40),
                  size = random_size(300);
    const int64_t stride = random_size(4), kernel = random_size(6), extent = (size - 1) * stride + kernel;
    const ConvTranspose2dGroupNormArgs args{.precision = Precision{trial % 2},
                                            .stride = {stride, stride},
                                            .num_groups = 4,
                                            .input = fake_tensor({samples, channels, size, size}),
                                            .weight = fake_tensor({channels, outputs, kernel, kernel}),
                                            .output = fake_tensor({samples, outputs, extent, extent})};
    Plan plan;
    CHECK(query(args, Context{}, plan).ok());
    CHECK(static_cast<int64_t>(plan.workspace_bytes) <= samples * channels * size * size * 5 + 32'000'000);
  }
}

TEST(a_large_weight_is_not_packed_again_for_each_sample) {
  for (const int64_t channels : {384, 512, 768, 1024, 2048}) {
    for (const Precision precision : {Precision::kTf32, Precision::kFloat32}) {
      const ConvTranspose2dArgs args{.precision = precision,
                                     .stride = {2, 2},
                                     .input = fake_tensor({16, channels, 16, 16}),
                                     .weight = fake_tensor({channels, 512, 5, 5}),
                                     .output = fake_tensor({16, 512, 35, 35})};
      fake_launches = 0;
      CHECK(conv_transpose2d(args, {.workspace = fake_tensor({}).data, .workspace_bytes = 1 << 30}).ok());
      CHECK(fake_launches < args.input.sizes[0]);
    }
  }
}

TEST(mismatched_products_are_refused) {
  Refusals(matmul, {.a = fake_tensor({2, 3, 4}), .b = fake_tensor({4, 5}), .output = fake_tensor({2, 3, 5})})
      .after([](auto& a) { a.b = fake_tensor({3, 5}); }, "(2, 3, 4) and b of shape (3, 5)")
      .after([](auto& a) { a.b = fake_tensor({3, 4, 5}); }, "do not broadcast")
      .after([](auto& a) { a.output = fake_tensor({3, 5}); }, "output must have shape (2, 3, 5)")
      .after([](auto& a) { a.precision = Precision{5}; }, "unknown precision");
  Refusals(linear, long_sum())
      .after([](auto& a) { a.bias = fake_tensor({23}); }, "bias must have shape (24)")
      .after([](auto& a) { a.pre_activation = a.output, a.pre_activation.strides[0] = 32; },
             "strides of output");
  Refusals(epilogue_backward, {.grad_output = fake_tensor({4, 5}), .activated = fake_tensor({4, 5})})
      .after([](auto& a) { a.activation = Activation::kGelu; }, "needs pre_activation");
}

TEST(mismatched_norms_and_convolutions_are_refused) {
  Refusals(group_norm, {.num_groups = 2, .input = fake_tensor({2, 6, 5}), .output = fake_tensor({2, 6, 5})})
      .after([](auto& a) { a.num_groups = 0; }, "must be positive")
      .after([](auto& a) { a.num_groups = 4; }, "not divisible")
      .after([](auto& a) { a.weight = fake_tensor({5}); }, "weight must have shape (6)")
      .after([](auto& a) { a.input.strides[0] = 64; }, "contiguous");
  Refusals(conv_transpose2d_group_norm, {.input = fake_tensor({1, 4, 5, 5}),
                                         .weight = fake_tensor({4, 6, 2, 2}),
                                         .output = fake_tensor({1, 6, 6, 6})})
      .after([](auto& a) { a.stride[1] = 2; }, "output must have shape (1, 6, 6, 10)")
      .after([](auto& a) { a.stride[0] = INT64_MAX; }, "too large")
      .after([](auto& a) { a.dilation[0] = 0; }, "dilation must be positive")
      .after([](auto& a) { a.num_groups = 4; }, "not divisible");
}

TEST(mismatched_recurrences_are_refused) {
  Refusals(rnn_cell, {.input = fake_tensor({3, 4}),
                      .hidden = fake_tensor({3, 5}),
                      .weight_ih = fake_tensor({5, 4}),
                      .weight_hh = fake_tensor({5, 5}),
                      .new_hidden = fake_tensor({3, 5})})
      .after([](auto& a) { a.hidden = fake_tensor({2, 5}); }, "different batch sizes")
      .after([](auto& a) { a.new_hidden = a.hidden; }, "cannot be hidden itself");
}

TEST(mismatched_layers_are_refused) {
  const RnnWeights weights{fake_tensor({5, 4}), fake_tensor({5, 5})};
  static constexpr int64_t kFalling[] = {3, 2, 1}, kRising[] = {2, 3, 1};
  Refusals(rnn, {.input = fake_tensor({7, 3, 4}), .forward = weights, .output = fake_tensor({7, 3, 5})})
      .after([](auto& a) { a.input.sizes[0] = 0; }, "no time steps")
      .after([](auto& a) { a.nonlinearity = Activation::kGelu; }, "tanh or relu")
      .after([](auto& a) { a.hidden = fake_tensor({1, 2, 5}); }, "hidden must have shape (1, 3, 5)")
      .after([](auto& a) { a.reverse = a.forward; }, "output must have shape (7, 3, 10)")
      .after([](auto& a) { a.reverse.bias_ih = fake_tensor({5}); }, "has no weight_hh");
  Refusals(rnn_backward, {.batch_sizes = kFalling,
                          .packed_steps = 3,
                          .input = fake_tensor({6, 4}),
                          .forward = weights,
                          .output = fake_tensor({6, 5})})
      .after([](RnnBackwardArgs& a) { a.batch_sizes = kRising; }, "must not rise")
      .after([](auto& a) { a.packed_steps = 2; }, "batch_sizes")
      .after([](auto& a) { a.grad_forward.weight_ih = fake_tensor({5, 5}); },
             "weight_ih must have shape (5, 4)");
}

TEST(an_unsupported_machine_hears_the_cause_and_the_cure) {
  const auto says = [](auto body, const char* text) {
    try {
      body();
    } catch (const Error& error) {
      return error.code == StatusCode::kUnsupportedDevice && std::strstr(error.what(), text);
    }
    return false;
  };
  CHECK(says([] { fail_for_driver(12040, 13000); },
             "CUDA 12.4, but this build needs CUDA 13: update the driver, or install the +cu12"));
  CHECK(says([] { fail_for_driver(0, 13000); }, "no NVIDIA driver"));
  CHECK(says([] { fail_for_card(12, 0, "sm_90a"); },
             "sm_120, but this build has code only for sm_90a: install"));
  CHECK(says([] { fail_for_card(7, 5, "sm_80"); }, "need sm_80 or later"));
}

TEST(a_short_workspace_is_refused_before_any_launch) {
  Plan plan;
  CHECK(query(long_sum(), Context{}, plan).ok() && plan.workspace_bytes > 0);
  Context context{.workspace = fake_tensor({}).data, .workspace_bytes = plan.workspace_bytes - 1};
  CHECK(linear(long_sum(), context).code == StatusCode::kWorkspaceTooSmall && fake_launches == 0);
  ++context.workspace_bytes;
  CHECK(linear(long_sum(), context).ok() && fake_launches == 2);
}

TEST(a_context_or_plan_of_another_size_is_refused) {
  Plan plan, shorter{.struct_size = offsetof(Plan, route)};
  const Context longer{.struct_size = sizeof(Context) + 8};
  CHECK(query(long_sum(), Context{}, shorter).code == StatusCode::kInvalidArgument);
  CHECK(shorter.workspace_bytes == 0);
  CHECK(query(long_sum(), longer, plan).code == StatusCode::kInvalidArgument);
  CHECK(linear(long_sum(), longer).code == StatusCode::kInvalidArgument);
}
