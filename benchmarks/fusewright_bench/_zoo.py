"""The models of `bench --models`, at their real sizes and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright_bench import _programs

Built = tuple[nn.Module, dict[str, Tensor]]


@dataclass(frozen=True)
class Model:
    name: str
    description: str
    library: str
    build: Callable[[Any], Built]
    """Takes the library. Every input has the batch first."""
    dtype: torch.dtype = torch.float32
    task: Literal["forward", "train", "generate"] | Callable[[nn.Module, Tensor], _programs.Step] = "forward"

    def instantiate(self) -> Built:
        library = import_module(self.library)
        with torch.device("cuda"):
            model, inputs = self.build(library)
        nn.Module.to(model, self.dtype).train(self.task == "train")
        return model, {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _text(kind: str, batch: int, length: int, **options: Any) -> Callable[[Any], Built]:
    def build(transformers: Any) -> Built:
        model_class = getattr(transformers, kind)
        model = model_class(model_class.config_class(**options))
        return model, {"input_ids": torch.randint(1, 30_000, (batch, length))}

    return build


def _vit(timm: Any) -> Built:
    return timm.create_model("vit_base_patch16_224"), {"x": torch.randn(64, 3, 224, 224)}


def _torchvision_vit(torchvision: Any) -> Built:
    model = torchvision.models.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, which would hide any error
    return model, {"x": torch.randn(64, 3, 224, 224)}


def _encoder(_: Any) -> Built:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return nn.TransformerEncoder(layer, 6), {"src": torch.randn(32, 256, 768)}


def _vae_decoder(diffusers: Any) -> Built:
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return vae.decoder, {"sample": torch.randn(1, 4, 64, 64)}


def _unet(diffusers: Any) -> Built:
    inputs = {"sample": torch.randn(8, 4, 64, 64), "encoder_hidden_states": torch.randn(8, 77, 768)}
    return diffusers.UNet2DConditionModel(cross_attention_dim=768), {
        **inputs,
        "timestep": torch.full((8,), 500),
    }


def _hifigan(transformers: Any) -> Built:
    config = transformers.SpeechT5HifiGanConfig(initializer_range=0.03)  # the default gives near silence
    return transformers.SpeechT5HifiGan(config), {"spectrogram": torch.randn(8, 400, 80)}


def _resnet(torchvision: Any) -> Built:
    return torchvision.models.resnet50(), {"x": torch.randn(64, 3, 224, 224)}


def _small(
    name: str,
    description: str,
    task: Any,
    batch: int,
    ends: int,
    width: int,
    activation: type[nn.Module] = nn.Tanh,
) -> Model:
    def build(_: Any) -> Built:
        return _programs.mlp(ends, width, activation), {"input": torch.randn(batch, ends)}

    return Model(name, f"{description}: an MLP {width} wide, batch {batch}", "torch", build, task=task)


_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
_gpt2 = Model("gpt2", "GPT-2, 8x1024", "transformers", _text("GPT2Model", 8, 1024, use_cache=False))
_bert = Model("bert", "BERT-base, 32x256", "transformers", _text("BertModel", 32, 256))
_llama = Model(
    "llama_bf16",
    "Llama, 2048 wide, MLP 8192, 8 layers, 4x1024",
    "transformers",
    _text("LlamaModel", 4, 1024, use_cache=False, **_LLAMA),
    torch.bfloat16,
)

MODELS = (
    _gpt2,
    replace(_gpt2, name="gpt2_bf16", dtype=torch.bfloat16),
    _bert,
    replace(_bert, name="bert_bf16", dtype=torch.bfloat16),
    Model("vit", "timm ViT-B/16, batch 64", "timm", _vit),
    Model("vit_torchvision", "torchvision ViT-B/16, batch 64", "torchvision", _torchvision_vit),
    Model("encoder", "nn.TransformerEncoder, 6 layers of 768, 32x256", "torch", _encoder),
    _llama,
    Model("vae_fp16", "Stable Diffusion VAE decoder, 512x512", "diffusers", _vae_decoder, torch.float16),
    Model("unet_fp16", "Stable Diffusion UNet, batch 8", "diffusers", _unet, torch.float16),
    Model(
        "unet3d_fp16",
        "a 3-D U-Net with InstanceNorm, 32 and 64 wide, 2x96x96x96",
        "torch",
        lambda _: (_programs.VolumeUNet(), {"x": torch.randn(2, 1, 96, 96, 96)}),
        torch.float16,
    ),
    Model("hifigan", "SpeechT5's HiFi-GAN, 8x400 frames", "transformers", _hifigan),
    Model("resnet50", "torchvision ResNet-50, batch 64", "torchvision", _resnet),
    Model("train_resnet50", "training that", "torchvision", _resnet, task=_programs.fit_classes),
    Model(
        "train_gpt2",
        "GPT-2 with its head and AdamW, 8x1024",
        "transformers",
        _text("GPT2LMHeadModel", 8, 1024, use_cache=False),
        task="train",
    ),
    Model(
        "generate_gpt2",
        "GPT-2, batch 1, 8 new tokens",
        "transformers",
        _text("GPT2LMHeadModel", 1, 16),
        task="generate",
    ),
    Model(
        "generate_llama_bf16",
        "that Llama, batch 1, 8 new tokens",
        "transformers",
        _text("LlamaForCausalLM", 1, 16, **_LLAMA),
        torch.bfloat16,
        "generate",
    ),
    *(
        _small(
            f"host_laplacian_{width}",
            "second derivatives in the loss",
            _programs.fit_laplacian,
            1024,
            2,
            width,
        )
        for width in (64, 128)
    ),
    _small("host_train", "a training step", _programs.fit, 128, 64, 256, nn.ReLU),
    _small("host_ode", "20 steps of Euler's method", _programs.solve, 128, 16, 64),
    _small("host_ode_train", "training through those", _programs.fit_solution, 128, 16, 64),
    _small("host_autocast", "those under autocast", _programs.solve_under_autocast, 8, 256, 256, nn.GELU),
    Model(
        "host_compiled",
        "a compiled feed-forward block, 512 wide, batch 1",
        "torch",
        lambda _: (_programs.Block(512), {"input": torch.randn(1, 512)}),
        task=_programs.run_compiled,
    ),
)
