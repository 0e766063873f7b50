"""Scaled dot-product attention in float32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention as stock_attention

from fusewright._routing import inspect
from fusewright._watching import admit_stock
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._operation import Form, Gradient, Operation, needs_gradient, wanted

_LARGEST_HEAD = 128
_LOWEST_SCORE = -torch.finfo(torch.float32).max / math.log2(math.e)


def _heads_like(tensor: Tensor, width: int, as_fused: bool) -> Tensor:
    samples, heads, tokens = tensor.shape[:3]
    if as_fused:
        return tensor.new_empty_strided(
            (samples, heads, tokens, width), (tokens * heads * width, width, heads * width, 1)
        )
    return tensor.new_empty(samples, heads, tokens, width)


def _factor(query: Tensor, scale: float | None) -> float:
    return float(query.shape[3] ** -0.5) if scale is None else scale


def _for_each_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _scores(query: Tensor, key: Tensor, mask: Any, is_causal: bool, scale: Any, as_fused: bool) -> Tensor:
    scores = (query * _factor(query, scale)) @ _for_each_query_head(key, query).mT
    if mask is not None:
        scores = scores + (mask.masked_fill(mask < _LOWEST_SCORE, -math.inf) if as_fused else mask)
    return scores + scores.new_full(scores.shape[2:], -math.inf).triu(1) if is_causal else scores


class _Attention(Operation):
    """src/torch/attention.cpp explains `as_fused`."""

    name = "attention"

    def stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Results:
        is_causal, scale, _ = options
        is_grouped = bool(query.shape[1] != key.shape[1])
        return (stock_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped),)

    def fake(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Results:
        return (_heads_like(query, value.shape[3], rest[-1]),)

    def training_form(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any
    ) -> Form | None:
        if needs_gradient(mask):
            return None
        if not options[-1]:  # stock's formula saves copies, so their owners may write to these, or free them
            query, key, value = query.clone(), key.clone(), value.clone()
        return _training, (query, key, value, mask, *options)


class _Training(_Attention):
    """Also returns the statistics of each query's softmax."""

    name = "attention_training"

    def stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Results:
        scores = _scores(query.detach(), key.detach(), mask, *options)
        largest = scores.amax(3).nan_to_num(math.nan, math.inf, 0.0)
        log_of_sum = (scores - largest[..., None]).logsumexp(3).nan_to_num(math.nan, math.inf, 0.0)
        if options[-1]:
            statistics = F.pad(largest + log_of_sum, (0, -query.shape[2] % 32), value=math.inf)
        else:
            statistics = torch.stack((largest, log_of_sum), 3)
        return *super().stock(query, key, value, mask, *options), statistics

    def fake(self, query: Tensor, *rest: Any) -> Results:
        rows = ((query.shape[2] + 31) // 32 * 32,) if rest[-1] else (query.shape[2], 2)
        return *super().fake(query, *rest), query.new_empty(*query.shape[:2], *rows)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        output, statistics = results
        return (*args[:4], output if args[-1] else output.clone(), statistics), args[4:]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        if grads[0] is None:
            return (None,) * 4
        found = _backward(grads[0], *saved[:4], *map(Tensor.detach, saved[4:]), *facts, list(needs[:3]))
        return *wanted(found, needs[:3]), None


class _Backward(Gradient):
    name = "attention_backward"

    def stock(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any
    ) -> Results:
        """From the operands alone, so that it can be differentiated."""
        _, _, is_causal, scale, as_fused, needs = rest
        weights = torch._safe_softmax(_scores(query, key, mask, is_causal, scale, as_fused), 3)
        slopes = weights * (grad @ _for_each_query_head(value, query).mT)
        slopes = (slopes - weights * slopes.sum(3, keepdim=True)) * _factor(query, scale)
        of_key, of_value = (
            each.reshape(*key.shape[:2], -1, *each.shape[2:]).sum(2)
            for each in (slopes.mT @ query, weights.mT @ grad)
        )
        found = slopes @ _for_each_query_head(key, query), of_key, of_value
        return tuple(each if need else grad.new_empty(0) for each, need in zip(found, needs, strict=True))

    def fake(self, grad: Tensor, *rest: Any) -> Results:
        as_fused, needs = rest[-2:]
        return tuple(
            _heads_like(operand, operand.shape[3], as_fused) if need else grad.new_empty(0)
            for operand, need in zip(rest[:3], needs, strict=True)
        )


_attention, _training, _backward = _Attention(), _Training(), _Backward()


def _is_fused_on_stock(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        torch._C._get_mem_efficient_sdp_enabled()
        and (mask is None or mask.stride(-1) == 1)
        and all(
            each.ndim == 4
            and each.shape[:2] == query.shape[:2]
            and each.stride(3) == 1
            and each.shape[3] % 4 == 0
            for each in (query, key, value)
        )
    )


def _misfit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> str | None:
    """Why no kernel takes these shapes. Stock then broadcasts them, or has the error."""
    if not 2 + enable_gqa <= query.ndim <= 4 or key.ndim != query.ndim or value.ndim != query.ndim:
        return "the operands do not all have 2, 3 or 4 dimensions"
    if query.numel() == 0 or value.numel() == 0:
        return "it is empty"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"a head has more than {_LARGEST_HEAD} channels"
    agree = key.shape[:-1] == value.shape[:-1] and key.shape[-1] == query.shape[-1]
    if query.ndim > 2:
        heads, families = query.shape[-3], key.shape[-3]
        agree = agree and (heads % families == 0 if enable_gqa or families == 1 else heads == families)
    if query.ndim > 3:
        agree = agree and key.shape[0] in (1, query.shape[0])
    if mask is not None:
        sizes = zip(reversed(mask.shape), reversed((*query.shape[:-1], key.shape[-2])), strict=False)
        agree = agree and 2 <= mask.ndim <= query.ndim and all(size in (1, whole) for size, whole in sizes)
    return None if agree else "the shapes differ"


def _obstacle(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> str | None:
    dropout_p, is_causal, enable_gqa = options
    is_boolean = type(mask) is type(query) and mask.dtype is torch.bool and mask.device == query.device
    operands = query, key, value, None if is_boolean else mask
    if reason := inspect(operands)[0]:
        return reason
    if torch.is_autocast_enabled() or any(
        each is not None and each.dtype is not torch.float32 for each in operands
    ):
        return "stock has faster kernels for 16-bit attention"
    if dropout_p != 0:
        return "only stock draws its masks for dropout"
    if needs_gradient(mask):
        return "the mask needs a gradient"
    if is_causal and mask is not None and not _is_fused_on_stock(query, key, value, mask):
        return "stock's formula takes no mask beside is_causal"
    return _misfit(query, key, value, mask, enable_gqa)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`"""
    function: Any = F.scaled_dot_product_attention
    is_patched = function is not stock_attention and function is not attention
    reason = _obstacle(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if reason or is_patched:
        admit_stock(
            "attention", reason or "torch.nn.functional.scaled_dot_product_attention has been replaced"
        )
        output: Tensor = (function if is_patched else stock_attention)(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return output

    mask, rank = attn_mask, query.ndim
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).float()
    options = bool(is_causal), scale, _is_fused_on_stock(query, key, value, mask)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    if rank < 4 or key.shape[0] != query.shape[0]:
        query = query[(None,) * (4 - rank)]
        key, value = (each[(None,) * (4 - rank)].expand(query.shape[0], -1, -1, -1) for each in (key, value))
    (output,) = _attention(query, key, value, mask, *options)
    return output if rank == 4 else output[(0,) * (4 - rank)]
