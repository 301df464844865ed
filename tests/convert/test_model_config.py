"""Reading OLMo-core's model config, and refusing what cannot be converted."""

import dataclasses
import importlib
import itertools
import json

import numpy as np
import pytest
import torch
from olmo_core.nn import rope as ropes
from transformers import OlmoHybridConfig
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridRotaryEmbedding

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.native.classes import CLASSES
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert import convert
from olmo_hybrid.convert.architecture.blocks import FIELDS
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families.support import assess_support
from olmo_hybrid.convert.parts import DeltaNet
from tests import architectures as a
from tests.support import cli, contents, editing, fixture, raises_refusal, read_json, refused


def assessed(config):
    return assess_support(current_model_config(json.loads(json.dumps(config.as_config_dict()))))


@pytest.mark.parametrize("kind", FIELDS)
def test_every_field_of_olmo_core_is_classified_with_its_default(kind):
    module, _, name = CLASSES[kind].rpartition(".")
    fields = {f.name: f for f in dataclasses.fields(getattr(importlib.import_module(module), name))}
    resolved = {"block", "block_pattern", "block_overrides"} if "block" in fields else set()
    assert fields.keys() - resolved <= FIELDS[kind].keys()
    for key, spec in FIELDS[kind].items():
        if spec and key in fields and isinstance(fields[key].default, int | float | str):
            assert spec.default == fields[key].default, key


def test_every_rope_scaling_of_olmo_core_is_known():
    assert {
        cls.__name__.removesuffix("Config") for cls in ropes.RoPEScalingConfig.__subclasses__()
    } <= FIELDS.keys()


def test_every_offending_field_and_layer_is_named(tmp_path, out):
    linear = a.block(a.delta_net(norm_eps=1e-3, conv_bias=True), a.POST)
    full = a.block(a.attention(clip_qkv=8.0, sliding_window=a.window(-1, -1, 16)), a.POST)
    step = a.save(a.model(linear, full, full, linear, embed_scale=2.0), tmp_path)
    error = refused("convert", step, out, "--custom-code")
    assert error["code"] == "unsupported_model"
    for line in (
        "model.embed_scale is 2,",
        "layers 0, 3: sequence_mixer.conv_bias is True",
        "layers 1-2: sequence_mixer.clip_qkv is 8,",
        "layers 0, 3: block.name is reordered_norm",
        "layers 0, 3: sequence_mixer.norm_eps is 0.001",
        "layer 2: sequence_mixer.sliding_window is 16",
    ):
        assert line in error["cause"]
    assert not out.exists()


def test_post_norm_hybrid_is_refused_with_the_way_out(out):
    error = refused("convert", fixture("hybrid-postnorm"), out)
    assert error["code"] == "needs_custom_code"
    assert "layers 0-2" in error["cause"] and "post-norm" in error["cause"]
    assert "--custom-code" in error["next_step"]


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (a.model(a.block(a.delta_net(), a.PRE)), "no attention layer"),
        (a.hybrid(attn=a.attention(qk_norm=None)), "qk_norm"),
        (
            a.hybrid(attn=a.attention(qk_norm=a.NORM.replace(bias=None))),
            "qk_norm.bias is True by default",
        ),
        (
            a.hybrid(attn=a.attention(rope=a.RoPEConfig(partial_rotary_factor=0.5))),
            "partial_rotary_factor",
        ),
        (
            a.model(*(a.block(a.attention(n_heads=n), a.POST) for n in (2, 4))),
            "layer 1: sequence_mixer.n_heads",
        ),
        (a.model(a.block(a.attention(rope=None), a.POST)), "rope is off"),
        (a.model(a.experts("dropless", gating_function="sigmoid")), "gating_function"),
        (a.model(a.experts("dropless", normalize_expert_weights=2.0)), "normalize_expert_weights"),
        (
            a.model(a.block(a.delta_net(), a.PRE), a.experts("dropless")),
            "layer 1: feed_forward.type",
        ),
        (a.model(a.experts("dropless"), a.block(a.attention(), a.POST)), "0-1: block.name"),
        (
            a.model(a.experts("dropless", mixer=a.delta_net()), a.experts("dropless")),
            "layer 0: sequence_mixer.type",
        ),
    ],
)
def test_inexpressible_setting_is_named(config, field):
    support = assessed(config)
    has_no_export = field in ("qk_norm.bias is True by default", "gating_function")
    with raises_refusal("unsupported_model" if has_no_export else "needs_custom_code") as raised:
        support.family(custom_code=has_no_export)
    assert field in raised.value.cause


def test_unknown_field_is_refused_by_name(step, out):
    with editing(step / "config.json") as config:
        config["model"]["block"]["gdn"]["sequence_mixer"]["new_idea"] = 3
    with raises_refusal("unsupported_model") as raised:
        convert(step, out)
    assert "layers 0-2: sequence_mixer.new_idea" in raised.value.cause


SCALINGS = [
    *(
        ropes.YaRNRoPEScalingConfig(8.0, 32, slow, old)
        for slow in (1, 32)
        for old in (4, 4096, 65_536, 1 << 30)
    ),
    *(
        ropes.StepwiseRoPEScalingConfig(gain, 8.0, low, 0.25, 8192)
        for gain in (1.0, 1.3)
        for low in (0.0, 0.5, 0.8)
    ),
    *(
        kind(gain)
        for kind in (ropes.ABFRoPEScalingConfig, ropes.PIRoPEScalingConfig)
        for gain in (1.0, 0.7)
    ),
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=repr)
def test_transformers_computes_the_frequencies_that_olmo_core_does(scaling):
    for theta, dim in itertools.product((10_000, 500_000), (16, 128)):
        support = assessed(
            a.hybrid(
                attn=a.attention(head_dim=dim, rope=a.RoPEConfig(theta=theta, scaling=scaling))
            )
        )
        config = support.family(custom_code=False).write(support.architecture)
        rotary = OlmoHybridRotaryEmbedding(OlmoHybridConfig(**config, pad_token_id=None))
        frequencies, gain = scaling.compute_scaled_inv_freq(theta, dim, torch.device("cpu"))
        np.testing.assert_allclose(rotary.inv_freq, frequencies, rtol=1e-5)
        assert rotary.attention_scaling == pytest.approx(gain)


@pytest.mark.parametrize(
    ("mixer", "note"),
    [
        (a.attention(head_dim=32), "vLLM ignores head_dim"),
        (a.attention(bias=True), "vLLM ignores attention_bias"),
        (a.attention(rope=a.RoPEConfig(scaling=a.YARN)), "mlx-lm ignores RoPE scaling"),
    ],
)
def test_says_what_other_runtimes_would_ignore(mixer, note, tmp_path, out):
    assert note in cli("convert", a.save(a.hybrid(attn=mixer), tmp_path), out)


def test_older_schema_gives_the_same_export(hybrid, tmp_path):
    convert(hybrid, tmp_path / "current")
    convert(fixture("hybrid-fla"), tmp_path / "older")
    assert contents(tmp_path / "current") == contents(tmp_path / "older")


@pytest.mark.parametrize(("indices", "attention_at"), [(None, [0, 2]), ([-1, 1], [1, 3])])
def test_older_schema_has_its_own_defaults(indices, attention_at):
    model = read_json(fixture("hybrid-fla") / "config.json")["model"]
    model["block"]["fla_hybrid_attention_indices"] = indices
    model["block"]["fla"]["fla_layer_kwargs"] = {"num_v_heads": 4}
    layers = read_native(current_model_config(model))[0].layers
    assert [
        index for index, layer in enumerate(layers) if layer.norm_orders == ["post"]
    ] == attention_at
    mixer = next(layer.parts(DeltaNet)[0] for layer in layers if layer.norm_orders == ["pre"])
    assert (mixer.num_key_heads, mixer.num_value_heads) == (2, 4)
    assert (mixer.key_head_dim, mixer.value_head_dim) == (256, 512)
    assert not mixer.allow_neg_eigval
    model["block"]["fla"]["fla_layer_kwargs"]["use_gate"] = False
    with pytest.raises(Refusal, match="use_gate"):
        current_model_config(model)


def test_config_of_olmo_core_2_0(tmp_path, out):
    step = a.save(a.PLAIN["llama"], tmp_path)
    convert(step, out)
    with editing(step / "config.json") as config:
        model = config["model"]
        (block,) = model.pop("block").values()
        block["attention"] = block.pop("sequence_mixer")
        del block["attention"]["type"], model["block_pattern"]
        block["attention"]["rope"]["scaling"] = {
            "_CLASS_": "olmo_core.nn.rope.RoPEScalingConfig",
            "factor": 8.0,
            "high_freq_factor": 4.0,
            "old_context_len": 64,
        }
        model.update(
            block=block,
            compile=True,
            dp_config={"_CLASS_": "olmo_core.distributed.parallel.DataParallelConfig"},
        )
    cli("convert", step, tmp_path / "old", "--parity")
    assert read_json(tmp_path / "old" / "config.json") == read_json(out / "config.json")
