"""A model that asks for Startile either reaches it, or is refused as it is set up."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, modeling_utils

import startile
from startile.transformers import register

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
VISION = SIZES | {"intermediate_size": 32, "image_size": 8, "patch_size": 4}
TOKENS = torch.tensor([[5, 6, 7, 8, 9]])


@pytest.fixture(scope="module", autouse=True)
def registered():
    register()


def config_of(kind, subclassed=False, **fields):
    config = type(AutoConfig.for_model(kind))
    return (type("Mine", (config,), {}) if subclassed else config)(**SIZES | fields)


def build(architecture, config, implementation):
    torch.manual_seed(0)
    return architecture._from_config(
        copy.deepcopy(config), attn_implementation=implementation
    ).eval()


@pytest.mark.parametrize("subclassed", [False, True], ids=["stock", "subclassed"])
@pytest.mark.parametrize(
    ("architecture", "fields", "reason"),
    [
        ("BloomForCausalLM", {}, "computes attention itself, in BloomAttention"),
        ("XGLMForCausalLM", {}, "computes attention itself, in XGLMAttention"),
        ("DebertaV2Model", {}, "computes attention itself, in DisentangledSelfAttention"),
        ("XLNetModel", {"d_head": 8, "d_model": 32, "n_head": 4}, "in XLNetRelativeAttention"),
        (
            "GPTNeoModel",
            {"num_layers": 1, "attention_types": [[["local"], 1]]},
            "itself, in GPTNeo",
        ),
        ("GitForCausalLM", {"vision_config": VISION}, "language model computes attention itself"),
        ("MambaModel", {}, "has no layer that calls"),
    ],
)
def test_a_model_that_would_not_reach_startile(architecture, fields, reason, subclassed):
    architecture = getattr(transformers, architecture)
    config = config_of(architecture.config_class.model_type, subclassed, **fields)
    with pytest.raises(startile.UnsupportedError, match=reason):
        build(architecture, config, "startile")

    model = build(architecture, config, "eager")
    with pytest.raises(startile.UnsupportedError, match=reason):
        model.set_attn_implementation("startile")
    configs = [part.config for part in model.modules() if hasattr(part, "config")]
    assert {config._attn_implementation for config in configs} == {"eager"}


def test_loading_such_a_model_is_refused(tmp_path):
    AutoModel.from_config(config_of("bloom")).save_pretrained(tmp_path)
    with pytest.raises(startile.UnsupportedError, match="BloomModel computes attention itself"):
        AutoModel.from_pretrained(tmp_path, attn_implementation="startile")


@pytest.mark.parametrize("name", ["CodeGenModel", "GPTJModel", "LlamaModel", "PegasusXModel"])
@pytest.mark.filterwarnings("ignore:Mine computes some attention itself")
@torch.no_grad()
def test_subclasses_of_a_model_and_its_config_match_eager(name, rt):
    architecture = type("Mine", (getattr(transformers, name),), {})
    sizes = {"rotary_dim": 4, "initializer_range": 0.3, "init_std": 0.3, "decoder_layers": 1}
    config = config_of(architecture.config_class.model_type, subclassed=True, **sizes)
    inputs = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    outputs = [build(architecture, config, on)(TOKENS, **inputs)[0] for on in ("startile", "eager")]
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert rt.trace.tasks


@torch.no_grad()
def test_a_part_with_attention_of_its_own_is_named_and_still_gets_its_causal_mask(rt):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), config_of("xglm", init_std=0.3)
    )
    architecture = transformers.VisionEncoderDecoderModel
    with pytest.raises(startile.UnsupportedError, match=r"other parts, of .*encoder"):
        build(architecture, config, "startile")
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "decoder_input_ids": TOKENS}
    models = [build(architecture, config, on) for on in ({"encoder": "startile"}, "eager")]
    assert_close(*(model(**inputs).logits for model in models), atol=1e-4, rtol=1e-4)
    assert rt.trace.tasks

    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        config_of("bloom", initializer_range=0.3), config_of("bert")
    )
    with pytest.warns(startile.StartileWarning, match="some attention itself, in BloomAttention"):
        models = [
            build(transformers.EncoderDecoderModel, config, on) for on in ("startile", "eager")
        ]
    assert_close(*(model.encoder(TOKENS)[0] for model in models))


def look_up(name):
    return modeling_utils.ALL_ATTENTION_FUNCTIONS[name]


class Mixer(torch.nn.Module):
    """Reaches the interface through a function, and is not named after attention."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    @torch.no_grad()
    def forward(self, x):
        return look_up(self.config._attn_implementation)(self, x, x, x, None)[0].transpose(1, 2)


class OwnConfig(transformers.PreTrainedConfig):
    pass


class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        small = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
        self.backbone = AutoModel.from_config(small, attn_implementation="startile")
        self.mixer = Mixer(config)
        self.post_init()

    def forward(self, x):
        return self.mixer(x)


def test_a_model_of_ones_own_with_a_part_that_has_no_attention(rt):
    model = pickle.loads(pickle.dumps(OwnModel(OwnConfig(attn_implementation="startile"))))
    x = torch.randn(1, 2, 5, 4)
    assert_close(
        model(x), torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    )
    assert rt.trace.tasks


def test_a_model_that_does_not_call_post_init_is_checked_when_it_first_runs():
    class Unfinished(transformers.PreTrainedModel):
        def forward(self, x):
            return x

    model = Unfinished(OwnConfig(attn_implementation="startile"))
    with pytest.raises(startile.UnsupportedError, match="Unfinished has no layer that calls"):
        model(TOKENS)
