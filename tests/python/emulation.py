"""Lets the CPU take the kernels' route, with stock standing in for each operator.

Everything around the operators is then tested without a GPU: routing, what is saved, and every gradient's
formula.
"""

import sys
from functools import partial

import torch
from fusewright import _routing
from fusewright._native import extension
from fusewright._swap import _leaves
from fusewright.ops._conv import CONVOLUTIONS
from fusewright.ops._operation import Operation


def operations():
    modules = [module for name, module in sys.modules.items() if name.startswith("fusewright.ops.")]
    values = [value for module in modules for value in vars(module).values()]
    for each in CONVOLUTIONS.values():
        values += each.plain, each.plain.gradients, each.with_group_norm, each.with_shortcut
    return {value for value in values if isinstance(value, Operation)}


def _enter(operation, *args):
    results = None if operation.body else operation.fake(*args)
    if results and args[0].is_meta:
        return results
    with torch.no_grad():
        values = operation.stock(*args)
        extension.set_vetter(vet := extension.set_vetter(None))
        results = results or map(torch.empty_like, values)
        return tuple(map(torch.Tensor.copy_, map(vet, results) if vet else results, values))


def emulate_kernels(monkeypatch, *, device="cpu", dtypes=_routing.KERNEL_DTYPES):
    monkeypatch.setattr(_routing, "EMULATED_DEVICES", (device,))
    monkeypatch.setattr(_routing, "KERNEL_DTYPES", dtypes)
    monkeypatch.setitem(_routing.capabilities, -1, (9, 0))
    monkeypatch.setattr(_leaves, "suits_kernels", lambda weight: True)
    for operation in operations():
        monkeypatch.setattr(operation, "_ask", lambda *args: ())
        for name in ("_fastest", "_on_kernels"):
            monkeypatch.setattr(operation, name, partial(_enter, operation))
