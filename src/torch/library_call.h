// One library call on torch's tensors, device, stream and allocator.
//
// An operator fills in the call's argument struct, with stand-ins for the tensors that do not exist yet. So a
// call can be validated, planned and left to stock before anything is allocated.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <new>
#include <optional>
#include <stdexcept>

#include "fusewright/fusewright.h"
#include "torch/layout.h"
#include "torch/operator.h"

namespace fusewright::operators {

struct Release {
  void operator()(Handle tensor) const { aoti_torch_delete_tensor_object(tensor); }
  void operator()(DeviceGuardHandle guard) const { aoti_torch_delete_device_guard(guard); }
};

using Owned = std::unique_ptr<AtenTensorOpaque, Release>;

// torch logs the cause.
inline void check(AOTITorchError error, const char* what) {
  if (error != AOTI_TORCH_SUCCESS) throw std::runtime_error(std::string(what) + " failed");
}

// Its sizes and strides, for any type and device. Axes beyond the last that a Tensor has are left out.
Tensor layout_of(Handle tensor);

class LibraryCall {
 public:
  LibraryCall(Caller& caller, Routing routing);

  template <class Args>
  Args& start(Status (*operation)(const Args&, const Context&)) {
    static_assert(sizeof(Args) <= sizeof(args_));
    function_ = reinterpret_cast<void (*)()>(operation);
    step_ = [](const LibraryCall& call, const Context& context, Plan* plan) {
      const Args& args = *std::launder(reinterpret_cast<const Args*>(call.args_));
      return plan ? query(args, context, *plan)
                  : reinterpret_cast<decltype(operation)>(call.function_)(args, context);
    };
    return *new (args_) Args;
  }

  // The first tensor decides the device.
  Tensor view(const char* name, Handle tensor);
  // Makes `field`, a view of `tensor`, that of a copy laid out so, unless it already is.
  void lay_out(Tensor& field, Handle tensor, const Tensor& layout);

  // Results come in the operator's order. One that is not needed is an empty tensor.
  void add_result(Tensor& field, const Tensor& layout, bool is_needed = true);
  // As `add_result`, but one that is not needed is null, as in aten.
  void add_optional_result(Tensor& field, const Tensor& layout, bool is_needed);
  // One that stock has, and that nothing reads.
  void add_unwritten_result(const Tensor& layout) { add_result(unwritten_, layout); }
  // Likewise, an integer for dropout. As stock's, it is on the CPU unless a graph is being captured.
  void add_generator_state() { pending_[pending_count_++] = {Pending::Role::kGeneratorState}; }
  // A result that the caller has brought. The call is declined if that may overlap one of `inputs`.
  void write_into(Tensor& field, Handle tensor, std::initializer_list<const Tensor*> inputs);
  void zero_last_result() { pending_[pending_count_ - 1].is_zeroed = true; }
  // Keeps the values of a tensor of integers on the CPU.
  std::span<const int64_t> integers(const char* name, Handle tensor);

  bool is_set(Flag flag) const { return caller_.is_set(flag); }
  Precision precision(const Tensor& operand, Flag allows_tf32) const {
    return operand.dtype == DType::kFloat32 && !obstacle_ && is_set(allows_tf32) ? Precision::kTf32
                                                                                 : Precision::kFloat32;
  }

  void decline(const char* obstacle) { obstacle_ = obstacle_ ? obstacle_ : obstacle; }
  // Stock's speed is then no reason to decline: unless the caller only asks, or while a flag is set.
  void keep_from_stock() { is_kept_from_stock_ = true; }
  void keep_from_stock_if(Flag flag) { veto_ = flag; }

  bool may_leave_to_stock() const { return routing_ != Routing::kKernels; }

  Outcome finish();

  // Gives results of stock's the strides that ours would have had, on which a trace has relied.
  void lay_out_as_results(std::span<Owned> results) const;

 private:
  // A tensor that the launch must provide.
  struct Pending {
    enum class Role { kResult, kCopy, kNullResult, kGivenResult, kGeneratorState };

    Role role;
    Tensor* field;  // null for a result that is not needed
    DType dtype;
    Handle source;  // of a copy, or the given result
    bool is_zeroed;
  };

  bool is_on_gpu() const { return !is_rehearsed_ && !is_simulated_; }
  Owned allocate(const Tensor& layout, int32_t type, bool on_cpu = false) const;
  Owned provide(const Pending& pending, CUstream_st* stream) const;
  Outcome launch(Context context, const Plan& plan);

  Caller& caller_;
  Routing routing_;
  bool is_rehearsed_;  // on meta tensors
  bool is_simulated_;  // on the CPU's
  alignas(8) char args_[sizeof(RnnBackwardArgs)];
  void (*function_)() = nullptr;
  Status (*step_)(const LibraryCall&, const Context&, Plan*) = nullptr;
  Pending pending_[kMostResults + 2];
  int pending_count_ = 0;
  std::vector<int64_t> integers_;
  Tensor unwritten_;
  int32_t device_type_ = -1;
  int32_t device_index_ = -1;
  std::unique_ptr<DeviceGuardOpaque, Release> on_device_;
  const char* obstacle_ = nullptr;
  bool is_kept_from_stock_ = false;
  std::optional<Flag> veto_;
};

}  // namespace fusewright::operators
