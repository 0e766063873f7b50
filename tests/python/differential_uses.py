"""What programs do with a model. Each use changes a `Program`, and any two can be combined."""

import copy
import io
import pickle
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import fusewright as fw
import torch
import torch.nn.functional as F
from fusewright._accuracy import tf32_flags
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as checkpoints
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm)
USES = {}


def use(function=None, *, needs_gpu=False, is_slow=False):
    """A slow use is combined with only a few others."""
    if function is None:
        return partial(use, needs_gpu=needs_gpu, is_slow=is_slow)
    function.needs_gpu, function.is_slow = needs_gpu, is_slow
    USES[function.__name__] = function
    return function


def weighed(y):
    """A loss whose gradient differs from element to element, and depends on no layout."""
    weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3
    return (y.float().sin() * weights).sum()


# Which tensors need gradients, and their types and layouts


@use
def frozen_parameters(program):
    program.model.requires_grad_(False)


@use
def frozen_input(program):
    program.x.requires_grad_(False)


@use
def frozen_first_half(program):
    tensors = [program.x, *program.model.parameters()]
    for tensor in tensors[: (len(tensors) + 1) // 2]:
        tensor.requires_grad_(False)


@use
def frozen_weights(program):
    for parameter in program.model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter.ndim == 1)


@use
def bfloat16(program):
    program.model.bfloat16()
    program.is_16_bit = True
    program.x.data, program.tolerance = program.x.data.bfloat16(), 0.15


@use
def permuted_input(program):
    """channels_last, where it has four dimensions."""
    if program.x.ndim > 1:
        program.x.data = (
            program.x.data.movedim(1, -1).contiguous().movedim(-1, 1)
            if program.x.ndim > 2
            else program.x.data.T.contiguous().T
        )


@use(needs_gpu=True)
def autocast(program):
    program.in_forward.append(lambda: torch.autocast("cuda", torch.float16))
    program.is_16_bit = True
    program.tolerance = max(program.tolerance, 0.05)


@use(needs_gpu=True)
def lowered_input(program):
    autocast(program)
    program.wrap(lambda forward: lambda x: forward(x.half()))


@use
def many_calls(program):
    program.wrap(lambda forward: lambda x: sum(forward(x * (1 + i / 8)) for i in range(4)))


# Edits in place


@use
def input_edited(program):
    program.edits.append(lambda x: x.mul_(2))


@use
def output_edited(program):
    program.edits_output = True


@use
def biases_edited(program):
    def edit(x):
        named = dict(program.model.named_parameters())
        biases = [p for name, p in named.items() if "bias" in name] or [
            p for p in named.values() if p.ndim == 1
        ][-1:]
        return [bias.add_(1) for bias in biases]

    program.edits.append(edit)


@use
def weights_edited(program):
    program.edits.append(lambda x: [p.add_(1) for p in program.model.parameters() if p.ndim > 1])


# Saved-tensor hooks


@use
def checkpoint(program):
    program.wrap(
        lambda forward: partial(checkpoints.checkpoint, forward, use_reentrant=False), outermost=True
    )
    program.is_hooked = True


@use
def reentrant_checkpoint(program):
    program.wrap(lambda forward: partial(checkpoints.checkpoint, forward, use_reentrant=True), outermost=True)


@use
def selective_checkpoint(program):
    def policy(context, operator, *args, **kwargs):
        if is_product := operator.overloadpacket in PRODUCTS:
            program.see("policy", (str(operator), context.is_recompute))
        return is_product

    contexts = partial(checkpoints.create_selective_checkpoint_contexts, policy)
    program.wrap(
        lambda forward: partial(checkpoints.checkpoint, forward, use_reentrant=False, context_fn=contexts),
        outermost=True,
    )
    program.is_hooked = program.needs_stock = True


def _copy(tensor):
    return tensor.detach().clone()


@use
def offloading(program):
    program.in_both(
        lambda: save_on_cpu(pin_memory=True) if program.x.is_cuda else saved_tensors_hooks(_copy, _copy)
    )
    program.is_hooked = True


@use
def saves_watched(program):
    def pack(tensor):
        program.see("saved", (tuple(tensor.shape), tensor.dtype))
        if tensor.is_floating_point():  # cuDNN's reserve has bytes that nothing writes
            program.see("saved values", _copy(tensor))
        return _copy(tensor)

    program.in_forward.append(lambda: saved_tensors_hooks(pack, lambda tensor: tensor))
    program.is_hooked = True


# What changes between the two passes


@contextmanager
def _module_hooks(model):
    handles = [module.register_forward_hook(lambda *_: None) for module in model.modules()]
    yield
    for handle in handles:
        handle.remove()


@use
def hooks_in_forward(program):
    program.in_forward.append(lambda: _module_hooks(program.model))


@use
def hooks_in_backward(program):
    program.in_backward.append(lambda: _module_hooks(program.model))


@use
def tf32_in_forward(program):
    program.in_forward.append(lambda: tf32_flags(matmul=True, convolution=True))
    program.tolerance = max(program.tolerance, 0.05)


def _strict(program):
    return nullcontext() if program.needs_stock else fw.strict()


@use
def strict_in_forward(program):
    program.in_forward.append(partial(_strict, program))


@use
def strict_in_backward(program):
    program.in_backward.append(partial(_strict, program))


@use
def unswapped_before_backward(program):
    program.in_backward.append(lambda: nullcontext(fw.unswap(program.model)))


# Observers


class Operators(TorchDispatchMode):
    """Sees those that compute something."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and not any(
            word in str(operator) for word in ("clone", "view", "zeros", "empty")
        ):
            self.see(str(operator))
        return operator(*args, **(kwargs or {}))


@use
def mode_in_forward(program):
    program.in_forward.append(lambda: Operators(partial(program.see, "operators")))
    program.needs_stock = True


@contextmanager
def _counting_flops(program):
    with FlopCounterMode(display=False) as counter:
        yield
    program.see("flops", counter.get_total_flops())


@use
def flops_counted(program):
    program.in_both(partial(_counting_flops, program))
    program.needs_stock = True


@use
def mode_in_backward(program):
    program.in_backward.append(lambda: Operators(lambda name: None))
    program.needs_stock = True


class Functions(TorchFunctionMode):
    """Sees the layers' functions, and changes one."""

    def __init__(self, see):
        self.see = see

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, result = function.__name__, function(*args, **(kwargs or {}))
        if any(
            word in name
            for word in ("linear", "mm", "mul", "elu", "silu", "tanh", "sigmoid", "norm", "conv", "rnn")
        ):
            self.see(name)
        return 1.5 * result if function is F.linear else result


@use
def function_mode(program):
    program.wrap(lambda forward: _within(lambda: Functions(partial(program.see, "functions")), forward))
    program.needs_stock = True


def _within(context, function):
    def call(*args):
        with context():
            return function(*args)

    return call


@contextmanager
def _patches():
    def scaled(owner, name):
        function = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: 1.25 * function(*args, **kwargs))

    with (
        scaled(F, "linear"),
        scaled(F, "gelu"),
        scaled(F, "relu"),
        scaled(F, "group_norm"),
        scaled(F, "conv_transpose2d"),
        scaled(torch, "matmul"),
    ):
        yield


@use
def patched(program):
    program.in_both(_patches)
    program.needs_stock = True


@use
def default_device(program):
    program.in_both(lambda: torch.device(program.x.device))


# Other ways to differentiate


@use
def input_gradient(program):
    program.gradients = lambda y, leaves: torch.autograd.grad(weighed(y), leaves[:1])


@use
def backward_twice(program):
    def gradients(y, leaves):
        torch.autograd.grad(weighed(y), leaves[-1:], retain_graph=True)
        return torch.autograd.grad(weighed(y), leaves)

    program.gradients = gradients


def _directions(y):
    return (torch.arange(2 * y.numel(), device=y.device).view(2, *y.shape) % 5 - 2).to(y.dtype)


def _batched_grad(program, y, leaves):
    if not program.is_forgiving:
        return torch.autograd.grad(y, leaves, _directions(y), is_grads_batched=True)
    each = [torch.autograd.grad(y, leaves, direction, retain_graph=True) for direction in _directions(y)]
    return [torch.stack(gradients) for gradients in zip(*each, strict=True)]


@use
def batched_gradients(program):
    program.gradients = partial(_batched_grad, program)
    program.needs_stock = True


@use
def second_derivative(program):
    def gradients(y, leaves):
        first = torch.autograd.grad(weighed(y), leaves, create_graph=True)
        return torch.autograd.grad(
            sum(weighed(gradient / 8) for gradient in first), leaves, materialize_grads=True
        )

    program.gradients, program.needs_stock = gradients, True
    program.tolerance *= 2


@use
def batched_hessian(program):
    def gradients(y, leaves):
        (first,) = torch.autograd.grad(weighed(y), leaves[0], create_graph=True)
        return _batched_grad(program, first, leaves[:1])

    program.gradients, program.needs_stock = gradients, True


@use
def vmapped_hessian(program):
    def gradients(y, leaves):
        (first,) = torch.autograd.grad(weighed(y), leaves[0], create_graph=True)
        return torch.vmap(lambda v: torch.autograd.grad(first, leaves[0], v))(_directions(first))

    program.gradients, program.needs_stock = gradients, True


@use
def gradient_in_forward(program):
    """As a model of forces does."""
    program.wrap(lambda forward: lambda x: torch.autograd.grad(weighed(forward(x)), x, create_graph=True)[0])
    program.needs_stock = program.differentiates_in_forward = True


@use
def func_grad(program):
    program.wrap(lambda forward: torch.func.grad(lambda x: weighed(forward(x))))
    program.needs_stock = True


@use
def func_vmap(program):
    program.wrap(lambda forward: lambda x: torch.vmap(forward)(torch.stack((x, -x))))
    program.needs_stock = True


@use
def forward_mode(program):
    def tangent(forward, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward(forward_ad.make_dual(x, x.detach().cos()))).tangent

    program.wrap(lambda forward: partial(tangent, forward))
    program.needs_stock = True


@use
def inference(program):
    program.in_forward.append(torch.inference_mode)
    program.gradients = lambda y, leaves: ()


# Copies and traces


@use
def deep_copy(program):
    program.model = copy.deepcopy(program.model)


@use
def pickled(program):
    program.model = pickle.loads(pickle.dumps(program.model))


@use(is_slow=True)
def jit_trace(program):
    program.model = torch.jit.trace(program.model, program.x)


@use(is_slow=True)
def fx_trace(program):
    program.entry = make_fx(program.model)(program.x)  # on the same parameters, in another order


@use(is_slow=True)
def exported(program):
    torch.export.save(torch.export.export(program.model, (program.x,)), stored := io.BytesIO())
    program.model = torch.export.load(io.BytesIO(stored.getvalue())).module()


@use(is_slow=True)
def compiled(program):
    torch.compiler.reset()
    is_traceable = not any(isinstance(module, torch.nn.RNNBase) for module in program.model.modules())
    program.model = torch.compile(program.model, fullgraph=is_traceable, backend="aot_eager")
