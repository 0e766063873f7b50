"""Times the planner's candidates, stock's too, on the operator calls that the sweep's shapes make.

A call is stored as plain data, so that it can be planned again without a GPU.
"""

import math
import random
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import fusewright as fw
import torch
from fusewright._accuracy import tf32_flags
from fusewright._steering import described_card, forced_candidate, listed_candidates, tf32_at_any_size
from fusewright.ops import _attention, _conv, _gated_linear, _gated_rnn, _linear, _matmul, _rnn, _rnn_layer
from fusewright_bench import _builders as build
from fusewright_bench._measure import Measurement, is_recurrent_layer
from fusewright_bench._shapes import random_rows
from fusewright_bench._timing import ROTATION_BYTES, Replay, flushed_gpu_times

OPERATIONS = {
    operation.name: operation
    for operation in (
        *(_matmul._matmul, _linear._linear, _gated_linear._gated),
        *(each.plain for each in _conv.CONVOLUTIONS.values()),
        *(each.plain.gradients for each in _conv.CONVOLUTIONS.values()),
        *(each.with_group_norm for each in _conv.CONVOLUTIONS.values()),
        *(_rnn._vanilla, _rnn_layer.rnn_layer, _rnn_layer._backward),
        *(_attention._attention, _attention._backward),
        *(_gated_rnn.gated_rnn, _gated_rnn._training, _gated_rnn._backward),
    )
}
SEED = 1000  # so that the sweep's usual seeds stay unseen
LONGEST_MICROSECONDS = 3000
MOST_CANDIDATES = 8
VALUES = 1 << 30


def stored(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    dtype = str(argument.dtype).removeprefix("torch.")
    return {"dtype": dtype, "size": list(argument.shape), "stride": list(argument.stride())}


def arguments_of(call, make):
    return [make(**argument) if isinstance(argument, dict) else argument for argument in call["arguments"]]


def on_meta(dtype, size, stride):
    return torch.empty_strided(size, stride, dtype=getattr(torch, dtype), device="meta")


@contextmanager
def flags_of(call):
    with tf32_flags(matmul=call["tf32"], convolution=call["tf32"]), tf32_at_any_size():
        yield


def calls_of(workload, card):
    calls = []
    allows_tf32 = (
        workload.convolution_tf32
        if workload.description.startswith(("nn.RNN", "nn.LSTM", "nn.GRU")) or workload.name == "convolution"
        else workload.matmul_tf32
    )

    def noting(name, launch):
        def wrapper(args, enter):
            calls.append({"operator": name, "arguments": list(map(stored, args)), "tf32": allows_tf32})
            return launch(args, enter)

        return wrapper

    measurement = Measurement(workload, "meta")
    with ExitStack() as stack, described_card(*card), fw.strict(), fw.record():
        for name, operation in OPERATIONS.items():
            stack.enter_context(mock.patch.object(operation, "launch", noting(name, operation.launch)))
        measurement.ours(*measurement.inputs())
    return calls


def common_row(dice):
    """The round sizes that models have, which the sweep seldom draws together."""
    widths, rows = (512, 768, 1024, 1536, 2048, 3072, 4096, 8192), 2 ** dice.randrange(15)
    image = 2 ** dice.randrange(2, 8), 2 ** dice.randrange(4, 8), *(dice.choice((8, 16, 24, 32, 48, 64)),) * 2
    convolution = image, 2 ** dice.randrange(4, 8), dice.choice((3, 4))
    layer = (
        2 ** dice.randrange(4, 9),
        dice.choice((4, 8, 12, 16, 32, 64, 128)),
        *(dice.choice((128, 192, 256, 384, 512)) for _ in "IH"),
    )
    axes, channels = dice.choice((1, 2, 2, 2, 2, 3)), 2 ** dice.randrange(5, 10)
    side = dice.choice(((1024, 8192), (7, 14, 28, 56, 16, 32, 64, 128, 256), (16, 32, 64))[axes - 1])
    batch = max(2 ** dice.randrange(20, 26) // (channels * side**axes), 1)
    kernel, stride = dice.choice(((1, 1), (3, 1), (3, 1), (3, 1), (3, 2)))
    shape, outputs = (batch, channels, *(side,) * axes), dice.choice((channels // 2, channels, 2 * channels))
    ordinary = build.conv(
        "convolution", f"conv{axes}d", shape, outputs, kernel, stride=stride, padding=kernel // 2
    )
    stem = build.conv(
        "convolution",
        "conv2d",
        (2 ** dice.randrange(7), 3, 224, 224),
        min(channels, 128),
        dice.choice((3, 7)),
        stride=stride,
        padding=1,
    )
    vocoder = build.conv(
        "convolution",
        "conv_transpose1d",
        (2 ** dice.randrange(5), channels, 1024),
        channels // 2,
        8 * stride,
        stride=4 * stride,
    )
    row = dice.choice(
        [
            *(
                build.linear("product", rows, *dice.choices(widths, k=2), name)
                for name in ("gelu_tanh", "silu", "gelu")
            ),
            build.swiglu("product", rows, *dice.choices(widths, k=2)),
            build.matmul_tn("product", *dice.choices(widths, k=3)),
            *(replace(build.convt_gelu_gn(*convolution), name="convolution"),) * 2,
            build.convt("convolution", *convolution, 2, 1),
            *(ordinary, ordinary, ordinary, replace(ordinary, trains=True), stem, vocoder),
            *[build.in_channels_last(ordinary)] * 2 * (axes > 1),
            build.rnn("recurrence", *layer, dice.choice(("RNN", "LSTM", "GRU"))),
            build.rnn(
                "recurrence",
                dice.choice((1, 64)),
                *layer[1:3],
                2 ** dice.randrange(7, 11),
                dice.choice(("LSTM", "GRU")),
            ),
        ]
    )
    dtype = dice.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    return replace(row, dtype=dtype, matmul_tf32=dice.random() < 0.25, convolution_tf32=dice.random() < 0.6)


def random_calls(count, card):
    """It has more gradients than the sweep, and fewer plain 16-bit products, which stock takes."""
    dice = random.Random(SEED)
    common = random.Random(SEED)
    for index, row in enumerate(random_rows(count, SEED)):
        if index % 4 == 0:
            yield from calls_of(common_row(common), card)
        if row.name not in ("activation", "group_norm"):
            trains = row.trains or (row.name in ("convolution", "attention") and dice.random() < 0.4)
            for call in calls_of(replace(row, trains=trains), card):
                if (
                    call["operator"] != "matmul"
                    or call["arguments"][0]["dtype"] == "float32"
                    or dice.random() < 0.3
                ):
                    yield call


def candidates_of(call, card):
    with flags_of(call), described_card(*card), listed_candidates() as candidates:
        OPERATIONS[call["operator"]].entry.ask(*arguments_of(call, on_meta))
    return candidates


def worth_timing(candidates):
    """The likeliest of each set of kernels, the next two, and some others."""
    ours = sorted((c for c in candidates if c.number), key=lambda c: c.microseconds)
    ours = [c for c in ours if c.microseconds < min(5 * ours[0].microseconds, 2 * LONGEST_MICROSECONDS)]
    firsts = {frozenset(name for name, *_ in c.terms): c for c in reversed(ours)}
    chosen = [
        *sorted(firsts.values(), key=lambda c: c.microseconds)[: MOST_CANDIDATES - 2],
        *ours[1:3],
        *random.sample(ours, len(ours)),
    ]
    return list({c.number: c for c in chosen}.values())[:MOST_CANDIDATES]


def fused_attention_backward(grad, query, key, value, mask, output, statistics, is_causal, scale, _, needs):
    mask, unused = None if mask is None else padded_mask(mask, query), torch.empty((), dtype=torch.int64)
    saved = query, key, value, mask, output, statistics, unused, unused
    return torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        grad, *saved, 0.0, [*needs, False], is_causal, scale=scale
    )


def padded_mask(mask, query):
    keys = mask.shape[3]
    return torch.nn.functional.pad(mask, (0, -keys % 16))[..., :keys].expand(*query.shape[:3], keys)


def stock_of(call, arguments):
    name = call["operator"]
    if name == "attention_backward":
        return fused_attention_backward
    if not is_recurrent_layer(name):
        return None if name.endswith("_group_norm") else OPERATIONS[name].stock
    if name.endswith(("_training", "_backward")):
        return None
    weight_ih, weight_hh = arguments[2:4] if name == "rnn" else arguments[3:5]
    (rows, width), features = weight_hh.shape, weight_ih.shape[1]
    kind = {1: torch.nn.RNN, 3: torch.nn.GRU, 4: torch.nn.LSTM}[rows // width]
    if rows > width and len(arguments[0]) == 1:  # as the planner expects of one step
        cell = getattr(torch.nn, f"{kind.__name__}Cell")(
            features, width, device="cuda", dtype=weight_ih.dtype
        )
        state = weight_ih.new_zeros(arguments[0].shape[1], width)
        return lambda x, *_: cell(x[0], (state, state) if kind is torch.nn.LSTM else state)
    layer = kind(features, width, device="cuda", dtype=weight_ih.dtype).eval()  # in cuDNN's one buffer
    return lambda x, *_: layer(x)


def single_time(function, arguments):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function(*arguments)
    start.record()
    function(*arguments)
    end.record()
    end.synchronize()
    return round(start.elapsed_time(end) * 1000)


class Timer:
    def __init__(self):
        self.values = {
            name: torch.randn(VALUES, device="cuda", dtype=getattr(torch, name)).mul_(0.02)
            for name in ("float32", "float16", "bfloat16")
        }
        self.position = 0
        self.pool = torch.cuda.graph_pool_handle()
        self.keeps_pool = Replay(torch.neg, [(self.values["float32"][:1],)], self.pool)

    def on_gpu(self, dtype, size, stride):
        """Each view takes the memory after the one before."""
        span = 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        start = self.position if self.position + span <= VALUES else 0
        self.position = start + math.ceil(span / 256) * 256
        return self.values[dtype].as_strided(size, stride, start)

    @torch.no_grad()
    def time(self, call, candidates):
        """The call, with the microseconds of stock and of each candidate beside its terms."""
        operation, first = OPERATIONS[call["operator"]], arguments_of(call, self.on_gpu)
        ours = operation.entry.on_kernels
        with flags_of(call):
            traffic = sum(t.nbytes for t in (*first, *ours(*first)) if isinstance(t, torch.Tensor))
            copies = min(
                math.ceil(ROTATION_BYTES / traffic), 2 if is_recurrent_layer(call["operator"]) else 16
            )
            input_sets = [arguments_of(call, self.on_gpu) for _ in range(copies)]
            replays = []
            for candidate in candidates:
                with forced_candidate(candidate.number):
                    replays.append(Replay(ours, input_sets, self.pool))
            stock, slow_time = stock_of(call, first), None
            if (
                stock
                and "conv" in call["operator"]
                and (once := single_time(stock, first)) > LONGEST_MICROSECONDS
            ):
                slow_time = once
            elif stock:
                replays.append(Replay(stock, input_sets, self.pool))
        times = [round(t, 2) for t in flushed_gpu_times(replays, rounds=3)]
        timed = [
            {
                "route": c.route,
                "microseconds": t,
                "terms": [
                    [name, count, [float(f"{a:.4g}") for a in amounts]] for name, count, amounts in c.terms
                ],
            }
            for c, t in zip(candidates, times, strict=False)
        ]
        return call | {"candidates": timed, "stock": times[-1] if len(times) > len(timed) else slow_time}


def card_at_hand():
    facts = torch.cuda.get_device_properties()
    return 10 * facts.major + facts.minor, facts.multi_processor_count, facts.shared_memory_per_block_optin


def timings(calls, seconds):
    """Yields a record of the card, and then one for each call until the time is up."""
    card, timer, end = card_at_hand(), Timer(), time.monotonic() + seconds
    yield {"name": torch.cuda.get_device_name(), "card": card, "torch": torch.__version__}
    for call in calls:
        if time.monotonic() > end:
            return
        candidates = worth_timing(candidates_of(call, card))
        if candidates and candidates[0].microseconds < LONGEST_MICROSECONDS:
            yield timer.time(call, candidates)
