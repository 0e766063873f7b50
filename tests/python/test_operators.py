"""The C++ operators: beside the rules by which they are traced, and without the Python package."""

import re
import sys
from pathlib import Path

import fusewright as fw
import heap
import pytest
import torch
from cmake_projects import build, output_of
from emulation import operations
from fusewright import _accuracy, _reference
from fusewright._native import extension
from fusewright._steering import vetted_memory
from hypothesis import given
from hypothesis import strategies as st
from random_cases import Operand
from support import OPERATIONS, gradients, on_an_h100, randn, sample_call, tensors_in
from test_properties import for_random_cases
from torch import nn
from torch.utils._pytree import tree_map_only

PACKAGE = Path(extension.__file__).parent


def layouts(tensors):
    """Strides count only where they lead somewhere."""
    return [
        (
            t.shape,
            t.dtype,
            [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1 and t.numel()],
        )
        for t in tensors
    ]


@pytest.mark.parametrize("op", OPERATIONS)
def test_results_are_laid_out_as_traces_expect(op, monkeypatch):
    compared = []

    def comparing(operation, enter):
        def wrapper(*args):
            results = enter(*args)
            expected = operation.stock(*args)[:1] if operation.body == "addmm" else None
            if operation.body == "activation":
                expected = [torch.empty_like(args[0])]
            if operation.body is None:
                expected = operation.fake(*args)
            assert expected is None or layouts(results) == layouts(expected)
            compared.append(expected is not None)
            return results

        return wrapper

    def run(case):
        args, kwargs = tree_map_only(Operand, lambda o: o.make(case.dtype, "meta"), (case.args, case.kwargs))
        with on_an_h100(), fw.strict(), fw.record():
            getattr(fw, op)(*args, **kwargs)
            gradients(getattr(fw, op), args, kwargs)

    for operation in operations():
        for name in ("_fastest", "_on_kernels"):
            monkeypatch.setattr(operation, name, comparing(operation, getattr(operation, name)))
    for_random_cases(op, 1, 60, run)
    assert sum(compared) >= 60


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 12)), max_size=5))
def test_any_strides_give_the_layout_that_torch_would(axes):
    x = torch.empty(200, device="meta").as_strided([size for size, _ in axes], [stride for _, stride in axes])
    with on_an_h100(), fw.strict():
        assert layouts([fw.silu(x)]) == layouts(
            [torch.empty_like(torch.empty(200).as_strided(x.shape, x.stride()))]
        )


def test_a_declined_call_allocates_nothing():
    a, allocated = randn(64, 64, dtype=torch.bfloat16, device="meta"), []
    with on_an_h100(), vetted_memory(lambda tensor: allocated.append(tensor) or tensor):
        fw.matmul(a, a)
        assert not allocated
        with fw.strict():
            fw.matmul(a, a)
    assert len(allocated) == 1


def test_an_error_in_python_comes_back_through_the_operator():
    with on_an_h100(), vetted_memory(lambda tensor: 1 / 0), pytest.raises(ZeroDivisionError):
        fw.silu(randn(4, device="meta"))


@pytest.mark.gpu
def test_new_memory_can_be_poisoned():
    seen = []
    with _accuracy.poisoned_memory(), vetted_memory(lambda tensor: seen.append(tensor.clone()) or tensor):
        fw.silu(randn(400))
    assert seen[0].isnan().all()


WITHOUT_THE_PACKAGE = """
import sys, torch
torch.ops.load_library(sys.argv[1])
torch.backends.cudnn.allow_tf32 = False  # for what is left to stock
calls, found = torch.load(sys.argv[2]), []
with torch.profiler.profile() as profile:
    for name, args in calls:
        try:
            found.append(getattr(torch.ops.fusewright, name)(*args))
        except RuntimeError as error:
            found.append(str(error))
kernels = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
assert "fusewright" not in sys.modules
torch.save((found, kernels), sys.argv[2])
"""


GROWTH_WITHOUT_THE_PACKAGE = """
import sys, heap, torch
torch.ops.load_library(sys.argv[1])
torch.set_num_threads(1)
def in_use_after(count, name, args):
    for _ in range(count):
        getattr(torch.ops.fusewright, name)(*args)
    args[0].cpu()
    return heap.bytes_in_use()
growth = []
for call in torch.load(sys.argv[2]):
    first, second, third = (in_use_after(50, *call) for _ in range(3))
    growth.append((call[0], min(second - first, third - second) / 50))  # a cache may fill once
torch.save(growth, sys.argv[2])
"""


def without_the_package(calls, folder, program=WITHOUT_THE_PACKAGE):
    torch.save(calls, folder / "calls.pt")
    output_of(sys.executable, "-c", program, PACKAGE / "lib" / "libfusewright_torch.so", folder / "calls.pt")
    return torch.load(folder / "calls.pt")


def operator_calls(device):
    def arguments(op):
        return tensors_in(sample_call(op, device=device))

    x, weight, bias = arguments("conv_transpose2d")
    last, geometry = x.contiguous(memory_format=torch.channels_last), ([2, 2], [1, 1], [0, 0], 1, [1, 1])
    (image, gain, shift), norm = arguments("group_norm"), (8, 1e-5, "gelu", "silu", False)
    steps, hidden, *cell = arguments("rnn_cell")
    sequence, layer = steps.view(5, 8, -1), (*cell, *cell[:3], None, "relu", False)
    return [
        ("matmul", arguments("matmul")),
        *(("linear", (*arguments("linear"), name, 2.0)) for name in _reference.ACTIVATIONS),
        ("linear_training", (*arguments("linear"), "silu", 1.0)),
        ("gated_linear", (*arguments("gated_linear"), "silu")),
        ("gated_linear_training", (*arguments("gated_linear"), "gelu")),
        ("group_norm", (image, gain, shift, *norm)),
        ("group_norm", (image.contiguous(memory_format=torch.channels_last), None, None, *norm)),
        ("conv_transpose2d", (last, weight, bias, *geometry, "tanh")),
        ("conv_transpose2d_group_norm", (x, weight, bias, gain, shift, *geometry, *norm)),
        ("conv2d", (*arguments("conv2d"), *geometry, "silu")),
        ("conv_transpose1d", (*arguments("conv_transpose1d"), [2], [1], [1], 1, [1], None)),
        ("instance_norm", (image, gain, None, 1e-5, "gelu")),
        ("rnn_cell", (steps, hidden, *cell, "tanh")),
        ("vanilla_rnn", arguments("vanilla_rnn")),
        ("vanilla_rnn", (sequence, hidden[:8], *arguments("vanilla_rnn")[2:])),
        ("rnn", (sequence, None, *layer, None, 8)),
        ("rnn", (steps, hidden[:32].view(2, 16, -1), *layer, torch.tensor([16, 16, 8]), 16)),
    ]


def calls_that_start_on_stock(device):
    """cuBLAS and cuDNN are faster at these, but what follows the product is still ours."""
    x, weight = (randn(rows, 4096, dtype=torch.bfloat16, scale=0.2, device=device) for rows in (32, 1024))
    image, filters = randn(1, 16, 2, 2, device=device), randn(16, 1, 17, 17, device=device)
    vectors, geometry = randn(3, 16, device=device), ([2, 2], [0, 0], [0, 0], 16, [1, 1])
    return [
        ("linear", (x, weight, None, "gelu_tanh", 1.0)),
        (
            "conv_transpose2d_group_norm",
            (image, filters, *vectors, *geometry, 8, 1e-5, "gelu", "silu", False),
        ),
    ]


def kernels_of_verified(calls, folder):
    found, kernels = without_the_package(calls, folder)
    for (name, args), results in zip(calls, found, strict=True):
        operation = next(o for o in operations() if o.name == name and o.body is None)
        wide = [a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
        results = _accuracy.as_tuple(results)
        assert not isinstance(results[0], str), results
        assert layouts(results) == layouts(operation.fake(*args))
        for triple in zip(results, operation.stock(*args), operation.stock(*wide), strict=True):
            _accuracy.assert_accurate(*triple)
    return [name for name in kernels if "fusewright" in name]


def test_the_library_alone_gives_stocks_results(device, tmp_path):
    assert bool(kernels_of_verified(operator_calls(device), tmp_path)) == (device == "cuda")


def test_the_library_alone_finishes_what_stock_starts(device, tmp_path):
    kernels = kernels_of_verified(calls_that_start_on_stock(device), tmp_path)
    families = set(re.findall(r"gemm|conv|activation_kernel|norm_kernel", str(kernels)))
    assert families == ({"activation_kernel", "norm_kernel"} if device == "cuda" else set()), kernels


def gelu_calls(device):
    """The products change no value. There is no kernel for float64."""
    values = torch.cat((torch.linspace(-12, 12, 4093), torch.tensor([1e-6, -6e4, 6e4]))).view(64, 64)
    return [
        ("linear", (values.to(device, dtype), torch.eye(64, device=device, dtype=dtype), None, name, 1.0))
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        for name in ("gelu", "gelu_tanh")
    ]


def test_the_library_alone_has_gelu_for_every_type(device, tmp_path):
    calls = gelu_calls(device)
    found, _ = without_the_package(calls, tmp_path)
    for (_, (x, _, _, name, _)), result in zip(calls, found, strict=True):
        torch.testing.assert_close(result, _reference.ACTIVATIONS[name](x.double()).to(x.dtype))


def test_the_library_alone_leaks_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setenv(*heap.EXACT_COUNTS)
    monkeypatch.setenv("PYTHONPATH", str(Path(heap.__file__).parent))
    calls = operator_calls(device) + calls_that_start_on_stock(device) + gelu_calls(device)
    growth = without_the_package(calls, tmp_path, GROWTH_WITHOUT_THE_PACKAGE)
    assert len(growth) == len(calls)
    assert [(name, bytes_a_call) for name, bytes_a_call in growth if bytes_a_call >= 16] == []


@pytest.mark.gpu
def test_the_library_alone_leaves_to_stock_what_that_runs_faster(tmp_path):
    a = randn(256, 256, dtype=torch.bfloat16)
    (product,), kernels = without_the_package([("matmul", (a, a))], tmp_path)
    assert torch.equal(product, a @ a)
    assert kernels
    assert not any("fusewright" in name for name in kernels)


def test_the_library_alone_refuses_bad_input(device, tmp_path):
    x = randn(4, 4, device=device)
    calls = [("linear", (x, x, None, "swish", 1.0)), ("matmul", (x, x[:3])), ("matmul", (x, x))]
    calls.append(("linear", (x.cpu().short(), x.cpu().short(), None, "gelu", 1.0)))
    (unknown, mismatched, product, of_integers), _ = without_the_package(calls, tmp_path)
    assert "floating" in of_integers
    assert "no activation 'swish'" in unknown
    assert ("(3, 4)" if device == "cuda" else "aten::matmul failed") in mismatched
    torch.testing.assert_close(product, x @ x)


class Calls(nn.Sequential):
    """On the CPU, a swapped model would trace as stock."""

    def forward(self, x):
        return torch.ops.fusewright.linear(x, self[0].weight, self[0].bias, "gelu", 1.0)


def test_a_cpp_program_runs_an_aotinductor_package(device, tmp_path):
    model = (nn.Sequential if device == "cuda" else Calls)(nn.Linear(256, 512), nn.GELU()).to(device)
    x = torch.linspace(-1, 1, 64 * 256, device=device).view(64, 256)
    with torch.no_grad():
        expected = model[1](model[0](x))
        fw.swap(model)
        program = torch.export.export(model, (x,))
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert "fusewright.linear" in str(program.graph)
    definitions = (
        f"-Dfusewright_DIR={PACKAGE}/lib/cmake/fusewright",
        f"-DTORCH_DIR={Path(torch.__file__).parent}",
    )
    printed = output_of(
        build("aoti_consumer", tmp_path / "build", *definitions) / "aoti_consumer", package, device
    )
    torch.testing.assert_close(
        torch.tensor([float(word) for word in printed.split()]), expected.cpu().flatten()
    )
