// Plans that are cached, kept and forced.
#include <cstring>
#include <set>
#include <string>

#include "fake_gpu.h"
#include "fusewright/fusewright.h"
#include "harness.h"
#include "runtime/test_hooks.h"

using namespace fusewright;

namespace {

const Context kAmple{.workspace = fake_tensor({}).data, .workspace_bytes = std::size_t{1} << 40};

LinearArgs layer(int64_t rows, int64_t depth, int64_t columns, DType dtype = DType::kFloat16) {
  return {.input = fake_tensor({rows, depth}, dtype),
          .weight = fake_tensor({columns, depth}, dtype),
          .output = fake_tensor({rows, columns}, dtype)};
}

template <class Args>
Plan plan_of(const Args& args, uint32_t candidate = 0) {
  Plan plan;
  TestHooks hooks{.candidate = candidate};
  CHECK(query(args, {.reserved = &hooks}, plan).ok());
  return plan;
}

}  // namespace

TEST(a_plan_is_made_once_for_all_addresses) {
  CHECK(plan_of(layer(4096, 4096, 4096)).prepared == plan_of(layer(4096, 4096, 4096)).prepared);
}

TEST(a_cached_plan_is_not_given_for_another_alignment_option_or_card) {
  const LinearArgs args = layer(4096, 4096, 4096);
  const Plan plan = plan_of(args);
  LinearArgs shifted = args, activated = args, strided = args;
  shifted.input.data = advance(args.input.data, args.input.dtype, 1);
  activated.activation = Activation::kGelu, ++strided.weight.strides[0];
  CHECK(plan.workspace_bytes == 0 && plan_of(shifted).workspace_bytes > 0 &&
        plan_of(strided).workspace_bytes > 0);
  CHECK(plan_of(activated).prepared != plan.prepared);
  fake_device = kA100;
  CHECK(std::strstr(plan.route, "sm90") && !std::strstr(plan_of(args).route, "sm90"));
}

TEST(a_packed_sequences_plan_depends_on_its_batch_sizes) {
  int64_t sizes[] = {3, 2, 1};
  const RnnArgs args{.batch_sizes = sizes,
                     .packed_steps = 3,
                     .input = fake_tensor({6, 4}),
                     .forward = {fake_tensor({5, 4}), fake_tensor({5, 5})},
                     .output = fake_tensor({6, 5})};
  const Plan plan = plan_of(args);
  sizes[0] = 4, sizes[1] = 1;
  CHECK(plan_of(args).prepared != plan.prepared);
}

TEST(a_kept_plan_outlasts_the_cache_and_fits_only_its_own_call) {
  const Plan plan = plan_of(layer(64, 64, 64));
  for (int rows = 100; rows < 10'000; ++rows) plan_of(layer(rows, 8, 8));
  Context context = kAmple;
  context.plan = &plan;
  const Status status = linear(layer(65, 64, 64), context);
  CHECK(status.code == StatusCode::kInvalidArgument && std::strstr(status.message, "other shapes") &&
        fake_launches == 0);
  CHECK(linear(layer(64, 64, 64), context).ok() && fake_launches == 1);
  const Plan blank;
  context.plan = &blank;
  CHECK(linear(layer(64, 64, 64), context).code == StatusCode::kInvalidArgument);
}

TEST(consecutive_candidates_take_the_routes_in_turn) {
  std::set<std::string> routes;
  for (uint32_t candidate = 1; candidate <= 8; ++candidate)
    routes.insert(plan_of(layer(200, 4096, 200), candidate).route);
  CHECK(routes.size() == 8);
}

// A run that made other choices than its rehearsal would find a plan of the wrong kind, or none.
TEST(every_candidate_runs_as_it_was_rehearsed) {
  for (uint32_t trial = 0; trial < 300; ++trial) {
    TestHooks hooks{.candidate = trial % 3 ? trial : 0};
    Context context = kAmple;
    context.reserved = &hooks;
    const DType dtype = static_cast<DType>(trial / 3 % 3);
    const auto tensor = [&](std::initializer_list<int64_t> sizes) { return fake_tensor(sizes, dtype); };
    const int64_t steps = random_size(6), batch = random_size(300), features = random_size(300),
                  width = random_size(2000);
    const RnnWeights weights{tensor({width, features}), tensor({width, width})};
    const Tensor x = tensor({steps, batch, features}), states = tensor({steps, batch, 2 * width});
    CHECK(rnn({.input = x, .forward = weights, .reverse = weights, .output = states}, context).ok());
    CHECK(rnn_backward({.input = x,
                        .forward = weights,
                        .reverse = weights,
                        .output = states,
                        .grad_output = states,
                        .grad_input = x,
                        .grad_forward = weights},
                       context)
              .ok());
    const int64_t side = random_size(200), outputs = random_size(100);
    const Tensor image = tensor({batch, features, side, side}), kernel = tensor({features, outputs, 4, 4}),
                 output = tensor({batch, outputs, 2 * side + 2, 2 * side + 2});
    CHECK(conv_transpose2d_group_norm({.stride = {2, 2}, .input = image, .weight = kernel, .output = output},
                                      context)
              .ok());
    CHECK(conv_transpose2d_backward({.stride = {2, 2},
                                     .input = image,
                                     .weight = kernel,
                                     .grad_output = output,
                                     .grad_input = image,
                                     .grad_weight = kernel},
                                    context)
              .ok());
    CHECK(linear(layer(random_size(1 << 18), random_size(1 << 14), width, dtype), context).ok());
  }
}
