"""Swapped models under the rest of PyTorch."""

import copy
import subprocess
import sys
from pathlib import Path

import fusewright as fw
import pytest
import torch
from emulation import emulate_kernels
from swap_models import everything
from torch import nn


def twins(device, *, recurrent=True):
    stock = everything().to(device)
    if not recurrent:
        del stock[3]
    model = copy.deepcopy(stock)
    fw.swap(model)
    return model, stock, torch.randn(6, 16, device=device)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def test_compiles_whole_and_sees_a_later_adapter(device):
    torch.compiler.reset()
    model, stock, x = twins(device, recurrent=False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, x), gradients(stock, x))
    for m in (model, stock):
        m[0].fc1 = nn.Sequential(m[0].fc1, nn.Softplus())
    torch.testing.assert_close(compiled(x), stock(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model, stock, x = twins(device, recurrent=not strict)
    program = torch.export.export(model, (x,), strict=strict)
    assert ("fusewright" in str(program.graph)) == (device == "cuda")
    torch.testing.assert_close(program.module()(x), stock(x))


@pytest.mark.parametrize("way", ["traced", "dynamo", "from_a_program"])
def test_onnx_export(way, device, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, stock, x = twins(device, recurrent=False)
    if device == "cpu":
        emulate_kernels(monkeypatch)
    model.eval()
    if way == "from_a_program":
        model = torch.export.export(model, (x,))
        assert "fusewright" in str(model.graph)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=way != "traced")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.cpu().numpy()})[0]), stock(x).cpu())


class Quantised(torch.Tensor):
    """Stands for the weights of quantisation libraries, which know `linear` and little else."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is nn.functional.linear:
                return func(args[0], (8 * args[1]).round() / 8, *args[2:])
            return func(*args, **(kwargs or {}))


def test_quantised_weights_go_to_stock(device):
    model, stock, x = twins(device)
    for m in (model, stock):
        for layer in (m[0].fc1, m[1].up):
            layer._parameters["weight"] = layer.weight.detach().as_subclass(Quantised)
    torch.testing.assert_close(model(x), stock(x))


@pytest.mark.gpu
def test_a_cuda_graph():
    model, _, x = twins("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


@pytest.mark.gpu
def test_a_gradient_scaler_skips_the_steps_that_it_would_have():
    *models, x = twins("cuda")
    scales, losses = [], []
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-12)
        for _ in range(8):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        scales.append(scaler.get_scale())
        losses.append(loss)
    assert scales[0] == scales[1] < 2.0**40
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("door", "scenario", "ranks"),
    [
        ("swap", "ddp", 2),
        ("swap", "fsdp", 1),
        ("swap", "dtensor", 1),
        ("enable", "ddp", 2),
        ("enable", "fsdp", 1),
    ],
)
def test_distributed(door, scenario, ranks, device, tmp_path):
    script = Path(__file__).with_name("swap_rank.py")
    processes = [
        subprocess.Popen(
            [sys.executable, script, door, scenario, device, tmp_path / "store", str(rank), str(ranks)]
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
