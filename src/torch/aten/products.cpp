// aten's products. Here and in the files beside it, a call that is declined or refused goes to stock, which
// then gives its own result or error.
#include <cmath>

#include "torch/registry.h"

namespace fusewright::operators {
namespace {

bool is_same_view(const Tensor& first, const Tensor& second) {
  return first.data == second.data && first.dtype == second.dtype &&
         std::ranges::equal(sizes_of(first), sizes_of(second)) && is_laid_out_as(first, second);
}

struct Product {
  int rank;  // 2, or 3 for batches
  Handle a, b;
  Handle addend = nullptr;
  double beta = 1, alpha = 1;
  Activation activation = Activation::kNone;
  Handle out = nullptr;
  bool is_in_place = false;

  void describe(LibraryCall& call) const {
    // The planner would say the same, but a model may have hundreds of these, and wait for the host.
    if (!is_float32(a) && call.may_leave_to_stock())
      return call.decline("cuBLAS is as fast on any type but float32");
    auto& args = call.start(addmm);
    args.a = call.view("a", a), args.b = call.view("b", b), args.addend = call.view("addend", addend);
    args.activation = activation, args.alpha = static_cast<float>(alpha),
    args.beta = static_cast<float>(beta);
    if (args.a.rank != rank || args.b.rank != rank || (rank == 3 && args.a.sizes[0] != args.b.sizes[0]))
      return call.decline("the operands' shapes do not fit");
    if (is_empty(args.a) || is_empty(args.b) || args.alpha == 0)
      return call.decline("there is nothing to multiply");
    if (!std::isfinite(args.alpha + args.beta)) return call.decline("a factor is not a finite float32");
    args.precision = call.precision(args.a, Flag::kMatmulTf32);
    if (!out && !is_in_place) return call.add_result(args.output, with_width(args.a, args.b.sizes[rank - 1]));

    args.accumulates = is_in_place || (addend && is_same_view(args.addend, call.view("out", out)));
    if (args.accumulates) args.addend = {};
    call.write_into(args.output, is_in_place ? addend : out, {&args.a, &args.b, &args.addend});
  }
};

enum class Form { kNew, kOut, kInPlace };

#define SCHEMA_OF_FORM(arguments) kForm == Form::kOut ? "(" arguments ", Tensor out)" : "(" arguments ")"

template <int kRank, Form kForm>
struct Mm {
  static constexpr const char* kSchema = SCHEMA_OF_FORM("Tensor a, Tensor b");
  Handle a, b, out = nullptr;

  void describe(LibraryCall& call) const {
    Product{.rank = kRank, .a = a, .b = b, .out = out}.describe(call);
  }
};

template <int kRank, Form kForm>
struct Addmm {
  static constexpr const char* kSchema =
      SCHEMA_OF_FORM("Tensor addend, Tensor a, Tensor b, float beta, float alpha");
  Handle addend, a, b;
  double beta, alpha;
  Handle out = nullptr;

  void describe(LibraryCall& call) const {
    Product{kRank, a, b, addend, beta, alpha, Activation::kNone, out, kForm == Form::kInPlace}.describe(call);
  }
};

// On CUDA, stock's GELU here is the tanh form.
template <Form kForm>
struct AddmmActivation {
  static constexpr const char* kSchema =
      SCHEMA_OF_FORM("Tensor addend, Tensor a, Tensor b, float beta, float alpha, bool use_gelu");
  Handle addend, a, b;
  double beta, alpha;
  bool use_gelu;
  Handle out = nullptr;

  void describe(LibraryCall& call) const {
    Product{2, a, b, addend, beta, alpha, use_gelu ? Activation::kGeluTanh : Activation::kRelu, out}.describe(
        call);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define_private<Mm<2, Form::kNew>>("aten::mm"),
    &define_private<Mm<2, Form::kOut>>("aten::mm.out"),
    &define_private<Mm<3, Form::kNew>>("aten::bmm"),
    &define_private<Mm<3, Form::kOut>>("aten::bmm.out"),
    &define_private<Addmm<2, Form::kNew>>("aten::addmm"),
    &define_private<Addmm<2, Form::kOut>>("aten::addmm.out"),
    &define_private<Addmm<2, Form::kInPlace>>("aten::addmm_"),
    &define_private<Addmm<3, Form::kNew>>("aten::baddbmm"),
    &define_private<Addmm<3, Form::kOut>>("aten::baddbmm.out"),
    &define_private<Addmm<3, Form::kInPlace>>("aten::baddbmm_"),
    &define_private<AddmmActivation<Form::kNew>>("aten::_addmm_activation"),
    &define_private<AddmmActivation<Form::kOut>>("aten::_addmm_activation.out"),
};

}  // namespace
}  // namespace fusewright::operators
