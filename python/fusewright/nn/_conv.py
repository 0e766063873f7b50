"""Drop-ins for the convolutions, by the rules of _drop_in.py."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusewright.nn._drop_in import is_left_to_compiler, is_stocks
from fusewright.nn._patches import has_stock_helper, own_forward, stock_helper
from fusewright.ops._conv import CONV1D, CONV2D, CONV3D, TRANSPOSE1D, TRANSPOSE2D, TRANSPOSE3D, Convolution


def is_as_usual(conv: Any) -> bool:
    """Whether `arguments_of` says what it computes. If not, it is patched, or stock has an error for it."""
    if conv.transposed:
        return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return has_stock_helper(conv, "_conv_forward")


def arguments_of(conv: Any, x: Tensor, output_size: list[int] | None = None) -> tuple[Any, ...]:
    """For its `Convolution`."""
    padding, output_padding = conv.padding, conv.output_padding
    if output_size is not None:
        sizes = conv.stride, padding, conv.kernel_size
        output_padding = conv._output_padding(x, output_size, *sizes, len(conv.kernel_size), conv.dilation)
    elif conv.padding_mode != "zeros":
        x, padding = F.pad(x, conv._reversed_padding_repeated_twice, mode=conv.padding_mode), 0
    return x, conv.weight, conv.bias, conv.stride, padding, output_padding, conv.groups, conv.dilation


def _forward(ours: Any, conv: Any, x: Tensor, output_size: list[int] | None = None) -> Tensor:
    if output_size is None and not is_dynamo_compiling() and (output := _AT_ONCE[ours](conv, x)) is not None:
        return output
    convolution: Convolution = ours._convolution
    is_compilers = ours is Conv2d and is_left_to_compiler(conv)
    if is_compilers or is_stocks(conv, ours, convolution.name) or not is_as_usual(conv):
        stock_forward: Callable[..., Tensor] = ours.__base__.forward
        return stock_forward(conv, x, *(() if output_size is None else (output_size,)))
    return convolution.convolve(*arguments_of(conv, x, output_size))


class Conv1d(nn.Conv1d):
    _convolution: ClassVar[Convolution] = CONV1D

    def forward(self, input: Tensor) -> Tensor:
        return _forward(Conv1d, self, input)


class Conv2d(nn.Conv2d):
    _convolution: ClassVar[Convolution] = CONV2D

    def forward(self, input: Tensor) -> Tensor:
        return _forward(Conv2d, self, input)


class Conv3d(nn.Conv3d):
    _convolution: ClassVar[Convolution] = CONV3D

    def forward(self, input: Tensor) -> Tensor:
        return _forward(Conv3d, self, input)


class ConvTranspose1d(nn.ConvTranspose1d):
    _convolution: ClassVar[Convolution] = TRANSPOSE1D

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _forward(ConvTranspose1d, self, input, output_size)


class ConvTranspose2d(nn.ConvTranspose2d):
    _convolution: ClassVar[Convolution] = TRANSPOSE2D

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _forward(ConvTranspose2d, self, input, output_size)


class ConvTranspose3d(nn.ConvTranspose3d):
    _convolution: ClassVar[Convolution] = TRANSPOSE3D

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _forward(ConvTranspose3d, self, input, output_size)


CONV_CLASSES = Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d


def _at_once(ours: Any) -> Callable[[Any, Tensor], Tensor | None]:
    methods = [(ours.__base__, "forward", own_forward(ours.__base__))]
    if not ours._convolution.is_transposed:
        methods.append((ours, "_conv_forward", stock_helper(ours, "_conv_forward")))
    convolution: Convolution = ours._convolution
    return convolution.plain.entry.as_conv_layer(ours, methods)


_AT_ONCE = {ours: _at_once(ours) for ours in CONV_CLASSES}
