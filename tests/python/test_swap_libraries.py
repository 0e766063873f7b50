"""`swap` on small configurations of real libraries' models."""

import copy
import subprocess
import sys

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from fusewright._swap import _leaves
from pytest import importorskip  # noqa: PT013
from torch.utils._pytree import tree_leaves


def tokens():
    return torch.randint(1, 90, (4, 24))


def language_model(name, **options):
    transformers = importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes, **options)), {"input_ids": tokens()}


def gpt2():
    return language_model("GPT2LMHeadModel", bos_token_id=0, eos_token_id=0)


def llama():
    return language_model("LlamaForCausalLM", intermediate_size=96)


def t5():
    model, inputs = language_model(
        "T5Model", d_ff=96, d_kv=16, num_decoder_layers=1, feed_forward_proj="gated-gelu"
    )
    return model, {**inputs, "decoder_input_ids": tokens()}


def whisper():
    transformers = importorskip("transformers")
    config = transformers.WhisperConfig(
        d_model=48, encoder_layers=1, encoder_ffn_dim=96, max_source_positions=20
    )
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return encoder, {"input_features": torch.randn(2, 80, 40)}


def bart():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("ffn_dim", 96), ("layers", 1))
    }
    return language_model("BartModel", decoder_attention_heads=2, **sizes)


def wav2vec2():
    layers = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "mask_time_prob": 0.0}
    return language_model("Wav2Vec2Model", intermediate_size=96, **layers)[0], {
        "input_values": torch.randn(2, 800)
    }


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = importorskip("diffusers").AutoencoderKL(block_out_channels=(32, 64), **blocks)
    return model, {"sample": torch.randn(2, 3, 16, 16)}


def unet(**options):
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32, **blocks, **options
    )
    return model, {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3]),
        "encoder_hidden_states": torch.randn(2, 5, 32),
    }


def from_timm(name, **options):
    return importorskip("timm").create_model(name, num_classes=200, **options), {
        "x": torch.randn(2, 3, 32, 32)
    }


VIT = {"img_size": 32, "embed_dim": 48, "depth": 2}

# name: (a builder, what every version of its library lets us fuse)
MODELS = {
    "gpt2": (gpt2, {"c_fc -> act"}),
    "bert": (
        lambda: language_model("BertModel", intermediate_size=96),
        {"dense -> intermediate_act_fn", "dense -> activation"},
    ),
    "llama": (llama, {"act_fn(gate_proj) * up_proj"}),
    "t5": (t5, {"act(wi_0) * wi_1"}),
    "whisper": (whisper, {"fc1 -> activation_fn"}),
    "bart": (bart, {"fc1 -> activation_fn"}),
    "wav2vec2": (wav2vec2, {"intermediate_dense -> intermediate_act_fn"}),
    "vae": (vae, {"norm1 -> nonlinearity", "norm2 -> nonlinearity", "conv_norm_out -> conv_act"}),
    "unet": (unet, {"norm2 -> nonlinearity"}),
    "unet_scale_shift": (lambda: unet(resnet_time_scale_shift="scale_shift"), {"norm1 -> nonlinearity"}),
    "vit": (lambda: from_timm("vit_tiny_patch16_224", **VIT), {"fc1 -> act"}),
    "eva": (
        lambda: from_timm("eva02_base_patch14_224", **VIT, patch_size=8, num_heads=2),
        {"act(fc1_g) * fc1_x"},
    ),
    "convnext_with_1x1": (lambda: from_timm("convnext_atto"), set()),
    "resnet_with_group_norm": (
        lambda: from_timm("resnetv2_50d_gn", layers=[1] * 4, channels=(128,) * 4),
        set(),
    ),
}


def first_output(model, inputs):
    return tree_leaves(model(**inputs))[0]


def prepared(builder, device, dtype=torch.float32):
    model, inputs = builder()
    moved = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
    return model.to(device, dtype).eval(), moved


def in_float64(model, inputs):
    return copy.deepcopy(model).double(), {
        name: x.double() if x.is_floating_point() else x for name, x in inputs.items()
    }


def output_and_gradient(model, inputs):
    output = first_output(model, inputs)
    weights = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    gradients = torch.autograd.grad(
        (output * weights).sum(), [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )
    return output.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_as_accurate_as_before(name, device):
    builder, sites = MODELS[name]
    model, inputs = prepared(builder, device)
    stock, reference = output_and_gradient(model, inputs), output_and_gradient(*in_float64(model, inputs))
    report = fw.swap(model)
    assert sites <= {site for found in report.fused.values() for site in found}
    with fw.record() as calls:
        ours = output_and_gradient(copy.deepcopy(model), inputs)
    assert calls
    assert any(call.route != "stock" for call in calls) == (device == "cuda")
    assert ours[0].stride() == stock[0].stride()
    for results in zip(ours, stock, reference, strict=True):
        _accuracy.assert_accurate(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("uses_autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "t5", "vae", "vit"])
def test_in_16_bits(name, uses_autocast):
    model, inputs = prepared(MODELS[name][0], "cuda", torch.float32 if uses_autocast else torch.bfloat16)
    reference = first_output(*in_float64(model, inputs))
    with torch.autocast("cuda", torch.bfloat16, uses_autocast), torch.no_grad():
        stock = first_output(model, inputs)
        fw.swap(model)
        _accuracy.assert_accurate(first_output(model, inputs), stock, reference)


def test_only_the_real_gelus_and_silus_are_taken(device):
    table = importorskip("transformers.activations").ACT2FN
    same = [
        "gelu",
        "gelu_python",
        "gelu_new",
        "gelu_fast",
        "gelu_pytorch_tanh",
        "gelu_accurate",
        "silu",
        "swish",
    ]
    stock = torch.nn.ModuleDict({name: table[name] for name in [*same, "quick_gelu", "gelu_10", "mish"]})
    model, x = copy.deepcopy(stock), 8 * torch.randn(999, device=device)
    assert list(fw.swap(model).swapped) == same
    for name in model:
        torch.testing.assert_close(model[name](x), stock[name](x))
        with torch.autocast(device, torch.bfloat16):
            assert model[name](x.bfloat16()).dtype == stock[name](x.bfloat16()).dtype


@pytest.mark.parametrize("builder", [gpt2, llama])
def test_generate(builder, device):
    model, inputs = prepared(builder, device)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**inputs, **options)
    fw.swap(model)
    assert torch.equal(model.generate(**inputs, **options), expected)


@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(("builder", "target"), [(gpt2, "c_fc"), (llama, "up_proj")])
def test_lora(builder, target, is_early, device):
    peft = importorskip("peft")
    model, inputs = prepared(builder, device)
    unadapted, outputs = first_output(model, inputs), []
    for m in (copy.deepcopy(model), model):
        if m is model and not is_early:
            fw.swap(m)
        torch.manual_seed(1)
        config = peft.LoraConfig(
            target_modules=[target], init_lora_weights=False, fan_in_fan_out=builder is gpt2
        )
        adapted = peft.get_peft_model(m, config).eval()
        if m is model and is_early:
            fw.swap(adapted)
        outputs.append(first_output(adapted, inputs))
    assert (outputs[0] - unadapted).abs().max() > 1e-3
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(first_output(adapted.merge_and_unload(), inputs), outputs[0])


def test_a_checkpoint_is_the_same_and_loads_without_us(tmp_path):
    model, _ = gpt2()
    model.save_pretrained(tmp_path / "stock")
    fw.swap(model)
    model.save_pretrained(tmp_path / "swapped")
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "swapped" / path.name).read_bytes()
    program = (
        "import sys; sys.modules['fusewright'] = None; import transformers;"
        "transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "swapped"], check=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    model, inputs = prepared(gpt2, device)
    fw.swap(model.train())
    found = []
    for m in (copy.deepcopy(model), model):
        if m is model:
            m.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        m(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        found.append([p.grad for p in m.parameters()])
    torch.testing.assert_close(*found)


def test_a_fused_layer_is_still_checkpointed(device):
    model, inputs = prepared(bart, device)
    assert "encoder.layers.0" in fw.swap(model.train()).fused
    model.gradient_checkpointing_enable({"use_reentrant": False})
    passes = []
    model.encoder.layers[0].self_attn.register_forward_pre_hook(lambda *_: passes.append(None))
    first_output(model, {**inputs, "use_cache": False}).sum().backward()
    assert len(passes) == 2


def test_the_report_counts_the_layers_that_run():
    model = importorskip("torchvision").models.swin_t().eval()
    report, called = fw.swap(model), set()
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    model(torch.randn(1, 3, 32, 32))
    assert set(report.swapped) <= called
    assert list(report.swapped.values()).count("Linear") == 28
    assert report.bypassing["features.1.0.attn"] == "uses the weights of qkv, proj itself"
    assert set(report.without_kernel.values()) == {"LayerNorm"}


@pytest.mark.parametrize("is_fast", [False, True])
def test_timms_older_name_for_fast_norm(is_fast):
    norm = importorskip("timm.layers").GroupNorm(8, 2)
    vars(norm).pop("_fast_norm", None)
    norm.fast_norm = is_fast
    fw.swap(norm)
    assert (_leaves._norm(norm, torch.randn(2, 8, 3, 3)) is None) == is_fast


@pytest.mark.parametrize("name", ["gpt2", "llama", "vae", "vit", "whisper"])
def test_compiles_with_no_new_graph_break(name, device):
    model, inputs = prepared(MODELS[name][0], device)
    graphs = []
    for m in (copy.deepcopy(model), model):
        if m is model:
            fw.swap(m)
        torch.compiler.reset()
        graphs.append([])
        compiled = torch.compile(m, backend=lambda graph, _: graphs[-1].append(graph) or graph)
        with torch.no_grad():
            torch.testing.assert_close(first_output(compiled, inputs), first_output(m, inputs))
    assert len(graphs[1]) == len(graphs[0])
    assert any("fusewright" in graph.code for graph in graphs[1]) == (device == "cuda")
