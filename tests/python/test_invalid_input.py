"""Bad arguments get a clear exception before any launch, and the next call works."""

import fusewright as fw
import pytest
import torch
from support import OPERATIONS, on_an_h100, randn, sample_call, verify

r = randn

REFUSED_BY_THE_LIBRARY = [
    (lambda: fw.matmul(r(3, 4), r(5, 6)), r"\(3, 4\).*\(5, 6\)"),
    (lambda: fw.matmul(r(2, 3, 4), r(5, 4, 6)), "broadcast"),
    (lambda: fw.linear(r(3, 4), r(5, 6)), r"input of shape \(3, 4\).*weight of shape \(5, 6\)"),
    (lambda: fw.linear(r(3, 4), r(5, 4), r(4)), r"bias must have shape \(5\)"),
    (lambda: fw.linear(r(3, 4), r(5, 4).half()), "weight is float16, but input is float32"),
    (lambda: fw.gated_linear(r(3, 4), r(5, 4), r(6, 4)), r"up_weight must have shape \(5, 4\)"),
    (lambda: fw.group_norm(r(2, 6, 4), 4), "6 channels.*num_groups = 4"),
    (lambda: fw.group_norm(r(2, 6, 4), 2, r(5)), r"weight must have shape \(6\)"),
    (lambda: fw.group_norm(r(6), 2), "input must have 2 to 8 dimensions"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(3, 4, 2, 2)), "must have 3 channels"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), r(3)), "bias must have shape"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), stride=0), "stride must be positive"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), padding=-1), "padding cannot be negative"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), padding=9), "leaves no output"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), output_padding=1), "output_padding"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), groups=3), "groups = 3"),
    (lambda: fw.conv_transpose2d(r(1, 4, 5, 5), r(4, 4, 2, 2), groups=0), "groups must be positive"),
    (lambda: fw.conv2d(r(1, 4, 5, 5), r(4, 3, 2, 2)), "must have 3 channels"),
    (lambda: fw.conv2d(r(1, 4, 5, 5), r(3, 2, 2, 2), groups=2), "3 output channels"),
    (lambda: fw.conv2d(r(1, 4, 5, 5), r(4, 4, 2, 2), dilation=5), "leaves no output"),
    (lambda: fw.conv1d(r(1, 4, 5), r(4, 4, 2), stride=0), "stride must be positive"),
    (lambda: fw.conv1d(r(1, 4, 5), r(4, 4, 2), stride=2, padding="same"), "needs a stride of 1"),
    (lambda: fw.conv1d(r(1, 4, 5), r(4, 4, 2), padding="full"), "'same' or 'valid'"),
    (lambda: fw.instance_norm(r(2, 4, 5), r(3)), "weight must have shape"),
    (lambda: fw.conv_transpose2d_group_norm(r(1, 4, 5, 5), r(4, 6, 2, 2), num_groups=4), "num_groups = 4"),
    (
        lambda: fw.conv_transpose2d_group_norm(r(1, 4, 5, 5), r(4, 6, 2, 2), num_groups=2, norm_bias=r(2)),
        "norm_bias",
    ),
    (lambda: fw.rnn_cell(r(3, 4), r(2, 5), r(5, 4), r(5, 5)), "different batch sizes"),
    (lambda: fw.rnn_cell(r(3, 4), r(3, 5), r(5, 4), r(5, 4)), "weight_hh must have shape"),
    (
        lambda: fw.vanilla_rnn(r(3, 4), r(3, 5), r(5, 8), r(5), r(2, 5), r(2)),
        r"i2h_weight must have shape \(5, 9\)",
    ),
    (lambda: fw.vanilla_rnn(r(3, 4), r(3, 5), r(5, 9), r(5), r(2, 5), r(3)), "h2o_bias must have shape"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"), REFUSED_BY_THE_LIBRARY, ids=[message for _, message in REFUSED_BY_THE_LIBRARY]
)
def test_refused_on_the_gpu(call, message):
    with fw.strict(), pytest.raises(RuntimeError, match=message):
        call()
    verify("silu", r(400))


@pytest.mark.parametrize(
    ("call", "message"), REFUSED_BY_THE_LIBRARY, ids=[message for _, message in REFUSED_BY_THE_LIBRARY]
)
def test_refused_on_a_described_card(call, message, monkeypatch):
    monkeypatch.setitem(globals(), "r", lambda *shape: torch.empty(shape, device="meta"))
    with on_an_h100(), pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("op", [op for op in OPERATIONS if op not in ("gelu", "silu")])
def test_mixed_devices(op):
    (x, *rest), kwargs = sample_call(op)
    with pytest.raises(RuntimeError, match=r"device|should be the same"):
        getattr(fw, op)(x.cpu(), *rest, **kwargs)


@pytest.mark.gpu
def test_a_single_value_per_group_and_batch_is_refused_as_stock_does():
    for function in (fw.group_norm, torch.nn.functional.group_norm):
        with pytest.raises(ValueError, match="more than 1 value"):
            function(r(1, 4), 4)


x = torch.ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fw.gelu(x, "fast"), RuntimeError, "approximate"),
        (lambda: fw.linear(x, x[0, 0], activation="swish"), ValueError, "activation must be one of.*'swish'"),
        (lambda: fw.linear(x, x[0, 0], scale=x.sum()), TypeError, "scale must be a number"),
        (lambda: fw.matmul(x.sum(), x), RuntimeError, "at least one dimension"),
        (lambda: fw.group_norm(x, 0), RuntimeError, "num_groups must be positive"),
        (lambda: fw.group_norm(x, 2, pre_activation=torch.relu), ValueError, "pre_activation must be one of"),
        (lambda: fw.conv_transpose2d(x[0, 0], x), RuntimeError, "3 or 4 dimensions"),
        (lambda: fw.conv_transpose2d(x, x, stride=(1, 2, 3)), RuntimeError, "stride must be one or two"),
        (lambda: fw.conv_transpose2d_group_norm(x[0], x, num_groups=1), RuntimeError, r"\(N, C, H, W\)"),
        (lambda: fw.rnn_cell(x, x, x, x, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda: fw.vanilla_rnn(x, x, x, x, x, x), RuntimeError, r"\(T, B, I\)"),
        (lambda: fw.nn.LinearActivation(2, 2, activation="swish"), ValueError, "activation"),
    ],
)
def test_refused_on_any_device(call, error, message):
    with pytest.raises(error, match=message):
        call()
