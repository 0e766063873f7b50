"""What src/torch/aten/interposer.cpp does, for a torch that it was not compiled for. A call takes longer."""

import functools
import threading
import warnings
from typing import Any

import torch
from torch._compile import _disable_dynamo

from fusewright import _watching
from fusewright._native import extension
from fusewright._precision import matmul_allows_tf32


class _Seat:
    def __init__(self, name: str, key: str) -> None:
        self._name, self._key, self._entry = name, key, extension.EagerEntry(name)
        packet, _, overload = name.removeprefix("aten::").partition(".")
        self._target = getattr(getattr(torch.ops.aten, packet), overload or "default")
        self._defaults = [(each.name, each.default_value) for each in self._target._schema.arguments]
        self._library: torch.library.Library | None = None
        self._is_enabled = False

    def switch(self, enables: bool) -> None:
        self._is_enabled = enables
        if enables and self._library is None:
            self._sit_on_top()
        elif not enables and self._may_leave():
            self._leave()

    def _may_leave(self) -> bool:
        """A library above may hand calls on to us, and torch frees a Python kernel under any thread."""
        return repr(self._topmost()) == self._own_name and threading.active_count() == 1

    def _topmost(self) -> Any:
        return torch.library.get_kernel(self._target, self._key)

    def _leave(self) -> None:
        if self._library is not None:
            self._library._destroy()
            self._library = None

    def _sit_on_top(self) -> None:
        self._beneath, self._library = self._topmost(), torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(self._target, self._kernel, self._key, with_keyset=True, allow_override=True)
        self._own_name = repr(self._topmost())

    def _ours(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_tracing():  # it records not `convolution`, but the call that stock's kernel makes
            return "torch.jit is tracing"
        # torch's own code can forbid TF32 for one thread, which Python cannot see.
        if "mm" in self._name and matmul_allows_tf32():
            return "TF32 is allowed, and this build has no compiled path for the installed torch"
        rest = (kwargs.get(name, default) for name, default in self._defaults[len(args) :])
        return self._entry.below_autograd(*args, *rest) or "no kernel takes these arguments"

    @_disable_dynamo
    def _kernel(self, keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if self._is_enabled:
            outcome = self._ours(args, kwargs)
            if not isinstance(outcome, str):
                _watching.note_aten(self._name, extension.last_route())
                return outcome if len(outcome) > 1 else outcome[0]
            _watching.note_aten(self._name, "stock", outcome)
        try:
            return self._beneath.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "has been invalidated" not in str(error):
                raise
        self._leave()  # the library beneath has gone, and torch shows only the topmost kernel
        self._sit_on_top()
        return self._beneath.call_boxed(keys, *args, **kwargs)


@functools.cache
def _seats(key: str) -> list[_Seat]:
    """A torch without CUDA lacks some kernels."""
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return [_Seat(name, key) for name in extension.replaced_operators() if has_kernel(name, key)]


def interpose(key: str, enables: bool) -> None:
    for seat in _seats(key):
        seat.switch(enables)
