"""The rows of the benchmark."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from fusewright_bench import _builders as build
from fusewright_bench._builders import Workload

_linear_swish = partial(build.linear, "linear_swish", activation="silu", scale=2.0)

HEADLINE = (
    build.rnn_step(8, 1024, 256, 128),
    _linear_swish(128, 1024, 512),
    build.gelu(2000),
    build.convt_gelu_gn((128, 32, 32, 32), 64),
    build.matmul_tn("matmul_tn", 4096, 1024, 2048),
)

SMALL = (
    build.rnn_step(8, 128, 64, 32),
    _linear_swish(32, 128, 64),
    build.gelu(200),
    build.convt_gelu_gn((2, 8, 8, 8), 16),
    build.matmul_tn("matmul_tn", 256, 64, 128),
)
"""The headline rows at a size for a machine without a GPU."""

_step, _swish, _activation, _block, _matmul = HEADLINE
_mlp = partial(build.linear, m=8192, k=768, n=3072, activation="gelu_tanh", product=(8192, 3072, 768))

PRODUCTS = (
    build.matmul_tn("matmul_tn_large", 8192, 2048, 4096),
    replace(_matmul, name="matmul_tn_tf32", matmul_tf32=True, product_count=1),
    replace(_swish, name="linear_swish_bf16", dtype=torch.bfloat16),
    build.linear("linear_swish_large", 128, 32768, 32768, "silu", 2.0),
    _mlp("linear_gelu_fp32", product_count=3),
    _mlp("linear_gelu_bf16", dtype=torch.bfloat16),
    build.linear("linear_decode_bf16", 16, 4096, 14336, "gelu_tanh", dtype=torch.bfloat16),
    build.swiglu("swiglu_bf16", 4096, 2048, 8192),
    replace(_matmul, name="train_matmul_tn", trains=True, product_count=9),
    replace(_swish, name="train_linear_swish", trains=True),
)

NORMS_AND_CONVOLUTIONS = (
    replace(_activation, name="gelu_bf16", dtype=torch.bfloat16),
    Workload(
        "gated_activation_bf16",
        "silu(gate) * up, the halves of 4096x8192",
        lambda draw: (draw(4096, 8192),),
        lambda ops, x: ops.gated_activation(*x.chunk(2, -1)),
        dtype=torch.bfloat16,
    ),
    *build.gn_silu("gn_silu_small", (2, 320, 64, 64)),
    *build.gn_silu("gn_silu_batch", (16, 640, 32, 32)),
    *build.gn_silu("gn_silu_vae", (1, 128, 512, 512)),
    build.convt("convt_dcgan", (128, 256, 8, 8), 128, 4, 2, 1),
    build.convt("convt_k3s2", (32, 64, 128, 128), 64, 3, 2, 1, 1),
    replace(_block, name="convt_gelu_gn_bf16", dtype=torch.bfloat16),
    replace(_block, name="convt_gelu_gn_exact", convolution_tf32=False),
    replace(build.convt_gelu_gn((128, 64, 256, 256), 64, 3, 1), name="convt_gelu_gn_large"),
    replace(_block, name="train_convt_gelu_gn", trains=True),
)

_LAYERS = (
    build.conv("conv_vae", "conv2d", (1, 128, 512, 512), 128, 3, padding=1),
    build.conv("conv_resnet", "conv2d", (128, 64, 56, 56), 64, 3, padding=1),
    build.conv("conv_deep", "conv2d", (8, 512, 64, 64), 512, 3, padding=1),
    build.conv("conv_strided", "conv2d", (32, 128, 64, 64), 256, 3, stride=2, padding=1),
    build.conv("conv_stem", "conv2d", (128, 3, 224, 224), 64, 7, stride=2, padding=3),
    build.conv("conv_audio", "conv1d", (16, 128, 8192), 128, 7, dilation=3, padding=9),
    build.conv("convt_audio", "conv_transpose1d", (16, 256, 1024), 128, 16, stride=8, padding=4),
    build.conv("conv_volume", "conv3d", (2, 32, 96, 96, 96), 32, 3, padding=1),
    build.conv("convt_volume_k2", "conv_transpose3d", (2, 64, 64, 64, 64), 32, 2, stride=2),
    build.conv(
        "convt_volume_k3",
        "conv_transpose3d",
        (16, 32, 16, 32, 32),
        64,
        3,
        stride=2,
        padding=1,
        output_padding=1,
    ),
)


def _forms_of(layer: Workload) -> Iterator[Workload]:
    for row in (layer, replace(layer, name=f"{layer.name}_fp16", dtype=torch.float16)):
        yield row
        if "audio" not in layer.name:
            yield replace(build.in_channels_last(row), name=f"{row.name}_nhwc")
    if layer.name in ("conv_vae", "conv_resnet", "conv_deep"):
        yield replace(layer, name=f"{layer.name}_exact", convolution_tf32=False)
    if layer.name in ("conv_vae", "conv_resnet", "conv_volume", "convt_volume_k3"):
        yield replace(layer, name=f"train_{layer.name}", trains=True)


_instance_norm = Workload(
    "instance_norm_volume",
    "instance_norm 2x32x96x96x96, LeakyReLU",
    lambda draw: (draw(2, 32, 96, 96, 96), draw(32), draw(32)),
    lambda ops, *args: ops.instance_norm(*args, activation="leaky_relu"),
)

CONVOLUTIONS = (
    *(row for layer in _LAYERS for row in _forms_of(layer)),
    _instance_norm,
    replace(_instance_norm, name="instance_norm_volume_fp16", dtype=torch.float16),
)

_GATED_LAYERS = {
    "long": (512, 10, 128, 256),
    "wide": (256, 64, 256, 512),
    "narrow": (100, 256, 64, 128),
    "large": (70, 32, 1024, 1024),
}

RECURRENCES = (
    replace(_step, name="rnn_cell_bf16", dtype=torch.bfloat16),
    replace(build.rnn_step(256, 16384, 16384, 8192), name="rnn_cell_large"),
    build.rnn("rnn_seq_fp32", 256, 8, 1024, 256),
    build.rnn("rnn_seq_fp16", 256, 8, 1024, 256, dtype=torch.float16),
    build.rnn("rnn_wide_fp32", 1024, 64, 256, 512),
    build.rnn("rnn_wide_fp16", 1024, 64, 256, 512, dtype=torch.float16),
    build.rnn("train_rnn_seq", 256, 8, 1024, 256, trains=True),
    *(
        build.rnn(f"{kind.lower()}_{name}_{suffix}", *sizes, kind, dtype=dtype)
        for kind in ("LSTM", "GRU")
        for name, sizes in _GATED_LAYERS.items()
        for suffix, dtype in (("fp32", torch.float32), ("fp16", torch.float16))
    ),
    *(
        build.rnn(f"train_{kind.lower()}_{name}", *_GATED_LAYERS[name], kind, trains=True)
        for kind in ("LSTM", "GRU")
        for name in ("long", "wide")
    ),
)

_gpt2 = build.attention("attention_gpt2", (8, 12, 1024, 64), causal=True)
_bert = build.attention("attention_bert", (32, 12, 256, 64))

ATTENTION = (
    _gpt2,
    _bert,
    build.attention("attention_vit", (64, 12, 197, 64)),
    build.attention("attention_long", (2, 16, 4096, 128)),
    build.attention("attention_small", (256, 8, 256, 32)),
    *(replace(row, name=f"train_{row.name}", trains=True) for row in (_gpt2, _bert)),
)

ALL = (*HEADLINE, *PRODUCTS, *NORMS_AND_CONVOLUTIONS, *CONVOLUTIONS, *RECURRENCES, *ATTENTION)
