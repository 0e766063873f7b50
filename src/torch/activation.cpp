#include "torch/registry.h"

namespace fusewright::operators {
namespace {

struct Activate {
  static constexpr char kSchema[] = "(Tensor x, Tensor? up, str? activation) -> Tensor";
  Handle x, up;
  ActivationFunction activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(activate);
    set_activation(args, activation), args.input = call.view("x", x), args.up = call.view("up", up);
    if (up &&
        (args.up.dtype != args.input.dtype || !std::ranges::equal(sizes_of(args.up), sizes_of(args.input))))
      call.decline("gate or up is a scalar");
    call.add_result(args.output, like(args.input));
  }
};

// The gradient of `x`, and that of `up` if there is one.
struct ActivateBackward {
  static constexpr char kSchema[] = "(Tensor grad, Tensor x, Tensor? up, str? activation) -> Tensor[]";
  Handle grad, x, up;
  ActivationFunction activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(activate_backward);
    set_activation(args, activation), args.grad_output = call.view("grad", grad);
    args.input = call.view("x", x), args.up = call.view("up", up);
    call.add_result(args.grad_input, like(args.input));
    if (up) call.add_result(args.grad_up, like(args.up));
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define_private<Activate>("activation"), &define_private<ActivateBackward>("activation_backward")};

}  // namespace
}  // namespace fusewright::operators
