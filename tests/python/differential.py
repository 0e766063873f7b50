"""Runs a program on twin models, and compares all that it could notice."""

import gc
import traceback
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import fusewright as fw
import torch
from differential_uses import weighed
from fusewright._steering import vetted_memory
from torch.nn.attention import SDPBackend, sdpa_kernel

BLOCK = 512  # the bytes in which torch allocates
# Not cuDNN's, which takes only 16 bits. Under vmap its backward gets none of the statistics that it needs.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Program:
    """One forward and one backward pass, for uses to change."""

    def __init__(self, model, x, is_forgiving):
        self.model, self.x, self.entry = model, x, None
        self.is_forgiving = is_forgiving
        """It does without what stock may refuse and we need not: edits in place, fused kernels, batching."""
        self.in_forward, self.in_backward = [], []
        """Functions that give a context."""
        self.edits, self.edits_output = [], False
        self.tolerance = 1e-4
        """In norm. A tensor that is mistaken for another errs by about 1."""
        self.is_hooked = self.is_16_bit = False
        self.needs_stock = False
        """For an observer or a second derivative, which `strict` would refuse."""
        self.differentiates_in_forward = False
        self.seen = defaultdict(list)
        self._wrappers = []

    def wrap(self, wrapper, *, outermost=False):
        self._wrappers.insert(len(self._wrappers) if outermost else 0, wrapper)

    def in_both(self, context):
        self.in_forward.append(context)
        self.in_backward.append(context)

    def see(self, what, value):
        self.seen[what].append(value)

    def forward(self, x):
        function = self.entry or self.model
        for wrapper in self._wrappers:
            function = wrapper(function)
        return function(x)

    def gradients(self, y, leaves):
        weighed(y).backward()
        return [leaf.grad for leaf in leaves]


@dataclass
class Outcome:
    program: Program | None = None
    results: list = field(default_factory=list)
    """The output, then the gradients."""
    error: Exception | None = None
    kept_bytes: int = 0
    peak_bytes: int = 0
    workspace_bytes: int = 0
    largest_result_bytes: int = 0
    calls: list = field(default_factory=list)


@contextmanager
def _all_of(contexts):
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


def _bytes_in_graph(y, given):
    """For the CPU, whose allocator keeps no count."""
    tensors, nodes, pending = [y], set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
            saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            tensors += [*saved, *getattr(node, "saved_tensors", ())]
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for t in tensors
        if isinstance(t, torch.Tensor) and t.ndim and torch._C._has_storage(t) and not t._is_zerotensor()
    }
    return sum(size for address, size in storages.items() if address not in {t.data_ptr() for t in given})


def _noting_allocations(outcome):
    def note(tensor):
        size = -(-tensor.nbytes // BLOCK) * BLOCK
        if tensor.dtype is torch.uint8:
            outcome.workspace_bytes = max(outcome.workspace_bytes, size)
        else:
            outcome.largest_result_bytes = max(outcome.largest_result_bytes, size)
        return tensor

    return vetted_memory(note)


def _settled_bytes():
    """Autograd's GPU thread can hold a finished pass, with its results' graph, until it starts the next."""
    empty = torch.empty(0, device="cuda", requires_grad=True)
    empty.backward(empty.detach())
    return torch.cuda.memory_allocated()


def _execute(program, outcome):
    edits = not program.is_forgiving
    leaves = [t for t in (program.x, *program.model.parameters()) if t.requires_grad]
    x = program.x.clone()  # not a leaf, so that it can be written to
    if on_gpu := x.is_cuda:
        start = _settled_bytes()
        torch.cuda.reset_peak_memory_stats()
    with _all_of(program.in_forward):
        y = program.forward(x)
    if on_gpu:
        outcome.kept_bytes = _settled_bytes() - start
    elif not program.is_hooked:
        outcome.kept_bytes = _bytes_in_graph(y, (x, *program.model.parameters()))
    if program.edits_output:
        y = y.mul_(2) if edits else y * 2
    with torch.no_grad():
        output = y.clone()
        for edit in program.edits if edits else ():
            edit(x)
    with _all_of(program.in_backward):
        outcome.results = [output, *(program.gradients(y, leaves) if leaves else ())]
    if on_gpu:
        outcome.peak_bytes = torch.cuda.max_memory_allocated() - start


def run(subject, uses, device, *, is_ours, is_forgiving=False):
    torch.manual_seed(0)
    ours, stock = subject.twins()
    for parameter in stock.parameters():
        parameter.data += torch.randn_like(parameter) / 8  # a norm starts at one and zero
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(subject.shape).to(device).requires_grad_()
    outcome = Outcome(Program((ours if is_ours else stock).to(device), x, is_forgiving))
    gc.disable()  # so that nothing old is freed while memory is counted
    try:
        with (
            warnings.catch_warnings(),
            subject.door() if is_ours else nullcontext(),
            torch.backends.cudnn.flags(enabled=not is_forgiving, allow_tf32=False),
            sdpa_kernel(SDPBackend.MATH if is_forgiving else ATTENTION_BACKENDS),
        ):
            warnings.simplefilter("ignore")
            for use in uses:
                use(outcome.program)
            if subject.needs_float32_on_hopper:
                is_other_card = x.is_cuda and torch.cuda.get_device_capability() != (9, 0)
                outcome.program.needs_stock |= outcome.program.is_16_bit or is_other_card
            with fw.record() as outcome.calls, _noting_allocations(outcome):
                _execute(outcome.program, outcome)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # or a checkpoint that failed would keep its hooks on
        outcome.error = error
    finally:
        gc.enable()
    return outcome


def _assert_alike(what, ours, stock, tolerance):
    assert len(ours) == len(stock), f"{len(ours)} {what} against {len(stock)}"
    scale = max(
        (t.double().square().mean().sqrt().item() for t in stock if t is not None and t.numel()), default=0
    )
    for index, (found, expected) in enumerate(zip(ours, stock, strict=True)):
        if found is None or expected is None:  # autograd may leave out a gradient that is zero
            found, expected = (
                torch.zeros_like(found if expected is None else expected)
                if t is None and (found is not None or expected is not None)
                else t
                for t in (found, expected)
            )
            if found is None:
                continue
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (
            f"{what} {index} is {found.dtype} {found.shape}"
        )
        error, size = (
            (t.double().nan_to_num(1e30).square().mean().sqrt().item())
            for t in (found.double() - expected.double(), expected)
        )
        # A gradient that cancels to nothing, as of a bias before a norm, is only rounding.
        assert not error > tolerance * max(size, scale / 8), f"{what} {index} errs by {error / size:.3g}"


def _bytes_kept_from_hooks(ours):
    """A second derivative runs our norm again, and keeps its input, weight and two statistics."""
    program = ours.program
    has_norm = any(call.op == "native_group_norm" and call.route != "stock" for call in ours.calls)
    is_held = has_norm and program.differentiates_in_forward and program.is_hooked
    return ours.largest_result_bytes + 3 * BLOCK if is_held else 0


def _assert_no_more_memory(ours, stock):
    """docs/python.md says what adds to the peak. One gradient is at most a quarter of stock's here."""
    program = ours.program
    assert ours.kept_bytes <= stock.kept_bytes + _bytes_kept_from_hooks(ours), (
        f"{ours.kept_bytes} bytes are kept, against {stock.kept_bytes}"
    )
    peak, allowance = (
        ours.peak_bytes - ours.workspace_bytes,
        stock.peak_bytes // (2 if program.needs_stock else 4),
    )
    assert peak <= stock.peak_bytes + allowance, f"the peak is {peak} bytes, against {stock.peak_bytes}"


def compare(subject, uses, device):
    """Raises AssertionError unless the program behaves on our twin as on stock's. Returns our outcome."""
    ours, stock = (run(subject, uses, device, is_ours=is_ours) for is_ours in (True, False))
    if stock.error is not None:
        if ours.error is not None:
            assert isinstance(ours.error, RuntimeError) == isinstance(stock.error, RuntimeError), (
                f"{ours.error!r}, but stock: {stock.error!r}"
            )
            return ours
        if "3rd+ order derivatives" in str(stock.error):  # its InstanceNorm has none to compare with
            return ours
        forgiven = run(subject, uses, device, is_ours=False, is_forgiving=True)
        assert forgiven.error is None, f"only stock raises {stock.error!r}"
        _assert_alike("result", ours.results, forgiven.results, ours.program.tolerance)
        return ours
    if ours.error is not None:
        raise AssertionError(f"only ours raises {ours.error!r}") from ours.error

    program = ours.program
    _assert_alike("result", ours.results, stock.results, program.tolerance)
    for what in {*program.seen, *stock.program.seen}:
        found, expected = program.seen[what], stock.program.seen[what]
        if what == "saved values":
            _assert_alike(what, found, expected, program.tolerance)
        else:
            assert found == expected, f"{what}: {found}, but on stock {expected}"
    _assert_no_more_memory(ours, stock)
    return ours
