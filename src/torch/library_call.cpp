#include "torch/library_call.h"

#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "planner/host_time.h"
#include "planner/prepared.h"
#include "runtime/test_hooks.h"

namespace fusewright::operators {
namespace {

constexpr std::uintptr_t kStandIn = 256;  // an address that is aligned as a new tensor's

// In the order of DType.
const int32_t kTypes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(),
                          aoti_torch_dtype_bfloat16()};

template <class T>
T read(AOTITorchError (*getter)(Handle, T*), Handle tensor) {
  T value;
  check(getter(tensor, &value), "reading a tensor");
  return value;
}

int32_t device_type_for(bool takes_meta, bool is_simulated) {
  if (takes_meta) return aoti_torch_device_type_meta();
  return is_simulated ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
}

const char* obstacle_in(Handle tensor, int32_t device_type) {
  if (read(aoti_torch_get_device_type, tensor) != device_type) return "a tensor is not on a CUDA device";
  if (std::ranges::count(kTypes, read(aoti_torch_get_dtype, tensor)) == 0)
    return "a tensor is not float32, float16 or bfloat16";
  return read(aoti_torch_get_dim, tensor) > kMaxRank ? "a tensor has more than 8 dimensions" : nullptr;
}

void* stand_in_for(const Tensor& layout) {
  return is_empty(layout) ? nullptr : reinterpret_cast<void*>(kStandIn);
}

// A torch without CUDA lacks this function, and never has a tensor that leads here.
CUstream_st* current_stream(int32_t device) {
  static const auto get = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  check(get ? get(device, &stream) : AOTI_TORCH_FAILURE, "finding the current stream");
  return static_cast<CUstream_st*>(stream);
}

bool is_capturing(CUstream_st* stream) {
  static const auto ask = reinterpret_cast<int (*)(CUstream_st*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return ask(stream, &status) == 0 && status != 0;
}

void copy_without_gradient(Handle target, Handle source) {
  const bool was_enabled = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError error = aoti_torch_copy_(target, source, false);
  aoti_torch_grad_mode_set_enabled(was_enabled);
  check(error, "a copy");
}

Outcome failure(const Status& status) {
  using enum Outcome::Kind;
  return {status.code == StatusCode::kUnsupportedDevice ? kUnsupported
          : status.code == StatusCode::kInvalidArgument ? kRefused
                                                        : kFailed,
          "", status.message};
}

struct NoRoom {};

class Pause {
 public:
  explicit Pause(Caller& caller) : caller_(caller) { caller.pause(); }
  ~Pause() { caller_.resume(); }

 private:
  Caller& caller_;
};

}  // namespace

Tensor layout_of(Handle tensor) {
  Tensor layout{.rank = static_cast<int>(std::min<int64_t>(read(aoti_torch_get_dim, tensor), kMaxRank))};
  std::copy_n(read(aoti_torch_get_sizes, tensor), layout.rank, layout.sizes);
  std::copy_n(read(aoti_torch_get_strides, tensor), layout.rank, layout.strides);
  return layout;
}

// Tests and the fitter plan for a card that they describe, on meta tensors.
LibraryCall::LibraryCall(Caller& caller, Routing routing)
    : caller_(caller),
      routing_(routing),
      is_rehearsed_(hooks_of(caller.context).card != nullptr),
      is_simulated_(hooks_of(caller.context).is_simulated) {}

Tensor LibraryCall::view(const char* name, Handle tensor) {
  if (!tensor) return {};
  Tensor view = layout_of(tensor);
  if (routing_ == Routing::kAskOnly && device_type_ < 0)
    is_rehearsed_ |= read(aoti_torch_get_device_type, tensor) == aoti_torch_device_type_meta();
  if (const char* obstacle = obstacle_in(tensor, device_type_for(is_rehearsed_, is_simulated_)))
    decline(obstacle);
  if (obstacle_) return view;

  const int32_t index = read(aoti_torch_get_device_index, tensor);
  const auto type = std::ranges::find(kTypes, read(aoti_torch_get_dtype, tensor));
  if (device_type_ < 0) {
    device_type_ = read(aoti_torch_get_device_type, tensor), device_index_ = index;
    DeviceGuardHandle guard = nullptr;
    if (is_on_gpu()) check(aoti_torch_create_device_guard(index, &guard), "setting the device");
    on_device_.reset(guard);
  }
  if (index != device_index_)
    throw std::runtime_error(std::string(name) + " is not on cuda:" + std::to_string(device_index_) +
                             "; all tensors must be on the same device");
  view.dtype = DType(type - kTypes);
  view.data = is_rehearsed_
                  ? reinterpret_cast<void*>(2 * kStandIn + read(aoti_torch_get_storage_offset, tensor) *
                                                               aoti_torch_dtype_element_size(*type))
                  : const_cast<void*>(read(torch_get_const_data_ptr, tensor));
  return view;
}

void LibraryCall::lay_out(Tensor& field, Handle tensor, const Tensor& layout) {
  if (is_laid_out_as(field, layout)) return;
  field = layout, field.data = stand_in_for(layout);
  pending_[pending_count_++] = {Pending::Role::kCopy, &field, layout.dtype, tensor};
}

void LibraryCall::add_result(Tensor& field, const Tensor& layout, bool is_needed) {
  if (is_needed) field = layout, field.data = stand_in_for(layout);
  pending_[pending_count_++] = {Pending::Role::kResult, is_needed ? &field : nullptr, layout.dtype};
}

void LibraryCall::add_optional_result(Tensor& field, const Tensor& layout, bool is_needed) {
  if (is_needed) return add_result(field, layout);
  pending_[pending_count_++] = {Pending::Role::kNullResult};
}

void LibraryCall::write_into(Tensor& field, Handle tensor, std::initializer_list<const Tensor*> inputs) {
  field = view("out", tensor);
  for (const Tensor* input : inputs) {
    if (!is_rehearsed_ && may_overlap(field, *input)) decline("the result overlaps an argument");
  }
  pending_[pending_count_++] = {Pending::Role::kGivenResult, &field, field.dtype, tensor};
}

std::span<const int64_t> LibraryCall::integers(const char* name, Handle tensor) {
  const Tensor layout = layout_of(tensor);
  if (layout.rank != 1 || layout.sizes[0] == 0 ||
      read(aoti_torch_get_dtype, tensor) != aoti_torch_dtype_int64() ||
      read(aoti_torch_get_device_type, tensor) != aoti_torch_device_type_cpu())
    throw std::runtime_error(std::string(name) + " must be a vector of int64 on the CPU, and not empty");
  const auto* values = static_cast<const int64_t*>(read(torch_get_const_data_ptr, tensor));
  for (int64_t i = 0; i < layout.sizes[0]; ++i) integers_.push_back(values[i * layout.strides[0]]);
  return integers_;
}

Owned LibraryCall::allocate(const Tensor& layout, int32_t type, bool on_cpu) const {
  Handle tensor = nullptr;
  // Before torch 2.13 the cause of a failure is lost. If it is not the memory, stock will meet it too.
  if (aoti_torch_empty_strided(layout.rank, layout.sizes, layout.strides, type,
                               on_cpu ? aoti_torch_device_type_cpu() : device_type_,
                               on_cpu ? -1 : device_index_, &tensor) != AOTI_TORCH_SUCCESS ||
      !(tensor = caller_.vet(tensor)))
    throw NoRoom{};
  return Owned(tensor);
}

Owned LibraryCall::provide(const Pending& pending, CUstream_st* stream) const {
  switch (pending.role) {
    case Pending::Role::kNullResult: return {};
    case Pending::Role::kGivenResult: return Owned(read(aoti_torch_new_tensor_handle, pending.source));
    case Pending::Role::kGeneratorState:
      return allocate({.rank = 0}, aoti_torch_dtype_int64(), is_on_gpu() && !is_capturing(stream));
    default:
      return allocate(pending.field ? *pending.field : dense(pending.dtype, {0}),
                      kTypes[static_cast<int>(pending.dtype)]);
  }
}

Outcome LibraryCall::finish() {
  using enum Outcome::Kind;
  if (obstacle_) return {kUnsuited, obstacle_};
  Plan plan;
  if (const Status status = step_(*this, caller_.context, &plan); !status.ok()) return failure(status);
  const bool may_leave =
      routing_ == Routing::kAskOnly || (routing_ == Routing::kFastest && !is_kept_from_stock_);
  const bool leaves = may_leave && *plan.stock_advantage && !(veto_ && is_set(*veto_));
  const double of_stock = plan.prepared->stock ? plan.prepared->stock->estimate.microseconds : 0;
  if (leaves) return {kSlower, plan.stock_advantage, {}, of_stock, of_stock};
  if (std::string_view(plan.route) == kNoRoute) return {kUnsuited, plan.stock_advantage};
  if (routing_ == Routing::kAskOnly)
    return {kAccepted, plan.route, {}, plan.prepared->estimate.microseconds, of_stock};
  try {
    return launch(caller_.context, plan);
  } catch (const NoRoom&) {
    return {kNoRoom, "there is no memory for the kernel's workspace"};
  }
}

Outcome LibraryCall::launch(Context context, const Plan& plan) {
  const Pause pause(caller_);
  const auto place = [&](const Owned& tensor, void* stand_in) {
    return is_rehearsed_ || !stand_in ? stand_in : read(aoti_torch_get_data_ptr, tensor.get());
  };
  if (is_on_gpu()) context.stream = current_stream(device_index_);
  Owned tensors[std::extent_v<decltype(pending_)>], workspace;
  for (int i = 0; i < pending_count_; ++i) {
    const auto& [role, field, dtype, source, is_zeroed] = pending_[i];
    tensors[i] = provide(pending_[i], context.stream);
    if (field) field->data = place(tensors[i], field->data);
    if (role == Pending::Role::kCopy) copy_without_gradient(tensors[i].get(), source);
    if (is_zeroed) check(aoti_torch_zero_(tensors[i].get()), "zeroing");
  }
  if (plan.workspace_bytes > 0) {
    workspace = allocate(dense({}, {static_cast<int64_t>(plan.workspace_bytes)}), aoti_torch_dtype_uint8());
    context.workspace = place(workspace, reinterpret_cast<void*>(kStandIn)),
    context.workspace_bytes = plan.workspace_bytes;
  }
  context.plan = &plan;
  if (const Status status = step_(*this, context, nullptr); !status.ok())
    return {Outcome::Kind::kFailed, "", status.message};

  Outcome outcome{.route = plan.route};
  for (int i = 0; i < pending_count_; ++i) {
    if (pending_[i].role != Pending::Role::kCopy)
      outcome.results[outcome.result_count++] = tensors[i].release();
  }
  return outcome;
}

void LibraryCall::lay_out_as_results(std::span<Owned> results) const {
  auto result = results.begin();
  for (const Pending& pending : std::span(pending_, pending_count_)) {
    if (pending.role == Pending::Role::kCopy) continue;
    Owned& given = *result++;
    const Tensor* wanted = pending.field;
    const Tensor found = layout_of(given.get());
    if (!wanted || read(aoti_torch_get_dim, given.get()) != wanted->rank ||
        !std::ranges::equal(sizes_of(found), sizes_of(*wanted)) || is_laid_out_as(found, *wanted))
      continue;
    Handle copy = nullptr;
    check(aoti_torch_empty_strided(wanted->rank, wanted->sizes, wanted->strides,
                                   read(aoti_torch_get_dtype, given.get()),
                                   read(aoti_torch_get_device_type, given.get()),
                                   read(aoti_torch_get_device_index, given.get()), &copy),
          "an allocation");
    const Owned source = std::exchange(given, Owned(copy));
    copy_without_gradient(copy, source.get());
  }
}

Outcome run(const Operator& op, const Value* arguments, Routing routing, Caller& caller) noexcept {
  try {
    LibraryCall call(caller, routing);
    op.describe(arguments, call);
    return call.finish();
  } catch (const std::exception& error) {
    const bool is_bad_value = dynamic_cast<const std::domain_error*>(&error);
    return {is_bad_value ? Outcome::Kind::kBadValue : Outcome::Kind::kRefused, "",
            std::string(op.name) + ": " + error.what()};
  }
}

bool suits_kernels(Handle tensor, bool takes_meta) {
  return !obstacle_in(tensor, device_type_for(takes_meta, false));
}

bool is_float32(Handle tensor) { return read(aoti_torch_get_dtype, tensor) == kTypes[0]; }

bool is_brief(Handle x, Handle weight) {
  const double elements = read(aoti_torch_get_numel, x),
               of_weight = weight ? read(aoti_torch_get_numel, weight) : 0;
  int64_t depth = 1;
  if (read(aoti_torch_get_dim, x) > 0) aoti_torch_get_size(x, -1, &depth);
  const double rows = elements / std::max<int64_t>(depth, 1);
  const int32_t type = read(aoti_torch_get_dtype, x);
  return is_brief_on_stock((2 * elements + of_weight) * aoti_torch_dtype_element_size(type), rows * of_weight,
                           type == kTypes[0]);
}

void release(Handle tensor) { Release{}(tensor); }

}  // namespace fusewright::operators
