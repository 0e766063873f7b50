"""One rank of a distributed test: DOOR SCENARIO DEVICE STORE RANK RANKS."""

import copy
import sys

import fusewright as fw
import torch
import torch.distributed as dist
from fusewright._steering import host_time_weighed
from swap_models import everything
from torch.distributed.device_mesh import init_device_mesh


def ddp(model, stock, inputs):
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(inputs[dist.get_rank()]).sum().backward()
    (sum(stock(x).sum() for x in inputs) / len(inputs)).backward()
    return [p.grad for p in model.parameters()]


def fsdp(model, stock, inputs):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = init_device_mesh(inputs.device.type, (1,))
    for module in (model[0].fc1, model[1], model):
        fully_shard(module, mesh=mesh)
    for m in (model, stock):
        m(inputs[0]).sum().backward()
    fw.unswap(model)
    assert isinstance(model[0].fc1, FSDPModule)
    assert not isinstance(model[0].fc1, fw.nn.Linear)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs[0]), stock(inputs[0]))
    model.reshard()
    return [p.grad.full_tensor() for p in model.parameters()]


def dtensor(model, stock, inputs):
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    parallelize_module(model[0], init_device_mesh(inputs.device.type, (1,)), plan)
    with fw.record() as calls:
        model(inputs[0]).sum().backward()
    assert calls[0] == fw.Call("linear", "stock", "an argument is a DTensor")
    stock(inputs[0]).sum().backward()
    return [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]


def main(door, scenario, device, store, rank, ranks):
    backend = "nccl" if device == "cuda" and ranks == "1" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(ranks))
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    stock, inputs = everything().to(device), torch.randn(int(ranks), 6, 16, device=device)
    model = copy.deepcopy(stock)
    fw._enable.DISPATCH_KEY = device.upper()
    fw.swap(model) if door == "swap" else fw.enable()
    with fw.record() as calls, host_time_weighed(False):
        found = globals()[scenario](model, stock, inputs)
    assert any(
        call.op in ("gated_linear_training", "aten::mm") and call.route != "stock" for call in calls
    ) == (device == "cuda")
    torch.testing.assert_close(found, [p.grad for p in stock.parameters()], rtol=1e-4, atol=1e-5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
