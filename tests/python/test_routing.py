import subprocess
import sys
import threading

import fusewright as fw
import pytest
import torch
from emulation import emulate_kernels
from fusewright import _reference, _routing
from support import OPERATIONS, randn, sample_call
from torch.autograd import forward_ad


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_cpu_gets_stocks_result(op):
    args, kwargs = sample_call(op, device="cpu")
    with fw.record() as calls:
        torch.testing.assert_close(getattr(fw, op)(*args, **kwargs), getattr(_reference, op)(*args, **kwargs))
    assert calls == [fw.Call(op, "stock", "a tensor is not on a CUDA device")]


@pytest.mark.parametrize("op", OPERATIONS)
def test_strict_raises_where_there_is_no_kernel(op):
    args, kwargs = sample_call(op, device="cpu")
    with fw.strict(), pytest.raises(RuntimeError, match=f"{op} has no kernel.*not on a CUDA device"):
        getattr(fw, op)(*args, **kwargs)


def test_scopes_nest_end_and_cover_other_threads():
    x = torch.ones(2)
    with fw.record() as outer:
        with fw.record() as inner:
            thread = threading.Thread(target=fw.silu, args=(x,))
            thread.start()
            thread.join()
        with fw.strict():
            with fw.strict():
                pass
            with pytest.raises(RuntimeError):
                fw.silu(x)
        fw.gelu(x)
    fw.silu(x)
    assert [call.op for call in inner] == ["silu"]
    assert [call.op for call in outer] == ["silu", "gelu"]


def stock_reason(call):
    with fw.record() as calls:
        result = call()
    assert calls[0].route == "stock"
    return calls[0].reason, result


@pytest.mark.parametrize("op", OPERATIONS)
def test_a_rocm_build_gets_stock(op, monkeypatch):
    """Its tensors say that they are on CUDA, and its cards report a capability of 9 or more."""
    emulate_kernels(monkeypatch)
    monkeypatch.setattr(_routing, "_IS_ROCM", True)
    args, kwargs = sample_call(op, device="cpu")
    assert "ROCm" in stock_reason(lambda: getattr(fw, op)(*args, **kwargs))[0]


def test_one_of_our_functions_may_replace_torchs(monkeypatch):
    emulate_kernels(monkeypatch)
    monkeypatch.setattr(torch.nn.functional, "gelu", fw.gelu)
    assert _routing.inspect((torch.ones(2),))[0] is None


def test_a_patch_from_before_our_import_counts_until_it_is_undone():
    program = """
import torch.nn.functional as F
genuine, F.linear = F.linear, lambda *args: genuine(*args)
from fusewright._observers import observer
assert "linear has been replaced" in observer()
F.linear = genuine
assert observer() is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
class TestOnTheGpu:
    def test_kernels_are_recorded_in_backward_too(self):
        x, weight = randn(64, 64).requires_grad_(), randn(64, 64)
        with fw.strict(), fw.record() as calls:
            fw.linear(x, weight, activation="gelu").sum().backward()
        assert [call.op for call in calls] == ["linear_training", "epilogue_backward", "matmul"]
        assert all(call.route != "stock" and not call.reason for call in calls)

    def test_an_activation_is_the_same_unwatched(self):
        x = randn(50, 70).T.requires_grad_()
        with fw.strict(), fw.record():
            watched = fw.gelu(x, "tanh")
        with torch.no_grad():
            unwatched = fw.gelu(x, "tanh")
        assert torch.equal(unwatched, watched)
        assert unwatched.stride() == watched.stride()
        assert fw.gelu(x).requires_grad

    def test_float64(self):
        assert "float64" in stock_reason(lambda: fw.silu(randn(4).double()))[0]

    def test_subclasses_keep_their_type(self):
        class Tagged(torch.Tensor):
            pass

        reason, result = stock_reason(lambda: fw.linear(randn(4, 4), randn(4, 4).as_subclass(Tagged)))
        assert "Tagged" in reason
        assert type(result) is Tagged

    def test_func_transforms(self):
        x = randn(5, 7)
        reason, result = stock_reason(lambda: torch.func.vmap(torch.func.grad(lambda t: fw.silu(t).sum()))(x))
        assert "torch.func" in reason
        torch.testing.assert_close(result, torch.func.grad(lambda t: _reference.silu(t).sum())(x))

    def test_forward_mode(self):
        a, tangent, b = randn(3, 4, 4)
        with forward_ad.dual_level():
            _, result = stock_reason(lambda: fw.matmul(forward_ad.make_dual(a, tangent), b))
            torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, tangent @ b)

    def test_sparse_operands_and_broadcast_biases(self):
        a, b = randn(2, 4, 4)
        assert "sparse" in stock_reason(lambda: fw.matmul(a.to_sparse(), b))[0]
        torch.testing.assert_close(stock_reason(lambda: fw.linear(a, b, a))[1], a @ b.T + a)

    def test_old_cards(self, monkeypatch):
        monkeypatch.setitem(_routing.capabilities, 0, (7, 5))
        assert "sm_80" in stock_reason(lambda: fw.silu(randn(4)))[0]

    def test_strict_overrides_a_speed_preference(self):
        a = randn(64, 64, dtype=torch.bfloat16)
        assert "cuBLAS" in stock_reason(lambda: fw.matmul(a, a))[0]
        with fw.strict(), fw.record() as calls:
            fw.matmul(a, a)
        assert calls[0].route.startswith("gemm")

    def test_a_lazily_negated_view(self):
        x = randn(400)
        assert torch.equal(fw.silu(x._neg_view()), fw.silu(-x))

    @pytest.mark.parametrize("op", OPERATIONS)
    def test_zeros_that_have_no_memory_at_an_offset(self, op):
        (x, *rest), kwargs = sample_call(op)
        zeros = torch._efficientzerotensor((x.shape[0] + 1, *x.shape[1:]), device="cuda")[1:]
        with fw.strict():
            found, expected = (
                getattr(fw, op)(t, *rest, **kwargs) for t in (zeros, torch.zeros_like(x).contiguous())
            )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def test_a_gradient_of_zeros_that_has_no_memory(self):
        x = randn(400).requires_grad_()
        assert not torch.autograd.grad(fw.silu(x), x, torch._efficientzerotensor(400, device="cuda"))[0].any()
