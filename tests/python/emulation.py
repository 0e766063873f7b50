"""Lets the CPU take the kernels' route, with stock standing in for each launch.

Everything around the launches is then tested without a GPU: routing, what is saved, and every gradient's
formula.
"""

import sys

import torch
from fusewright import _routing
from fusewright._swap import _leaves
from fusewright.ops import _activation, _rnn
from fusewright.ops._operation import Operation


def operations():
    modules = [module for name, module in sys.modules.items() if name.startswith("fusewright.ops.")]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Operation)}


def _launch(operation, *all_args):
    count = len(all_args) - len(torch._C.parse_schema(operation.name + operation.schema).arguments)
    if all_args[0].is_meta:
        return
    with torch.no_grad():
        for result, value in zip(all_args[:count], operation.stock(*all_args[count:]), strict=True):
            result.copy_(value)


def emulate_kernels(monkeypatch, *, device="cpu", dtypes=_routing.KERNEL_DTYPES):
    monkeypatch.setattr(_routing, "EMULATED_DEVICES", (device,))
    monkeypatch.setattr(_routing, "KERNEL_DTYPES", dtypes)
    monkeypatch.setitem(_routing.capabilities, -1, (9, 0))
    monkeypatch.setattr(_leaves, "suits_kernels", lambda weight: True)
    for module in (_activation, _rnn):  # their short cuts call the extension themselves
        monkeypatch.setattr(module, "is_plain_inference", lambda *tensors: False)
    for operation in operations():
        monkeypatch.setattr(type(operation), "launch", _launch)
