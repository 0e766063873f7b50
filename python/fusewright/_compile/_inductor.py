"""Gives plain `torch.compile` the graph pass while `enable` is in force.

Inductor's slots for custom passes are left to users, who may fill them at any time. This comes before them.
"""

import copy
import functools
import sys
from typing import Any

import torch

from fusewright._native import extension
from fusewright._observers import observer

is_enabled = False


def _guard_on_the_switch() -> None:
    """So that Dynamo keeps a graph for each setting."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import tls

    if (translator := getattr(tls, "current_tx", None)) is not None:
        source = AttrSource(translator.import_source(__name__), "is_enabled")
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


@functools.cache
def _intercept_inductor() -> None:
    """For good, since a graph that is compiled after `disable` needs its guard too."""
    stock_call: Any = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(stock_call)
    def call(self: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        from fusewright._compile._rewrite import fuse_for_inductor

        _guard_on_the_switch()
        if not is_enabled:
            return stock_call(self, module, *args, **kwargs)
        if not observer() and fuse_for_inductor(module):
            self = copy.copy(self)
            self.config = {"layout_optimization": False} | self.config
        # What Inductor has timed and cached holds for one setting.
        tag = f"{torch.compiler.config.cache_key_tag}+fusewright-{extension.version()}"
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return stock_call(self, module, *args, **kwargs)

    torch._TorchCompileInductorWrapper.__call__ = call  # type: ignore[method-assign, assignment]
    if "torch._dynamo" in sys.modules:  # what it has compiled so far has no guard
        torch._dynamo.reset_code_caches()


def switch(enables: bool) -> None:
    global is_enabled
    _intercept_inductor()
    is_enabled = enables
