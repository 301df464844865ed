"""Layers of any shape, settings that are declared once, and families that register themselves."""

import sys
from dataclasses import dataclass, replace

import pytest

from olmo_hybrid.convert import families
from olmo_hybrid.convert.architecture import (
    Architecture,
    LayerSpec,
    Sublayer,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.architecture.writer import checked_native
from olmo_hybrid.convert.families import family_named, keys, modules, registry
from olmo_hybrid.convert.families.family import family_mismatches, weight_mappings
from olmo_hybrid.convert.families.hf_config import HfConfig, PartKeys
from olmo_hybrid.convert.families.llama import Llama
from olmo_hybrid.convert.parts import Attention, Experts, Mlp, setting_for_parity
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import SectionReader
from olmo_hybrid.convert.settings.setting import field_tables, setting
from olmo_hybrid.convert.weights.mapping import check_coverage
from tests.support import raises_refusal

pytestmark = pytest.mark.quick

ATTENTION = Attention(num_heads=2, num_key_value_heads=2, head_dim=4, bias=False)
MLP = Mlp(intermediate_size=12)
EXPERTS = Experts(intermediate_size=6, num_experts=2, top_k=1)

MIXER_SUBLAYER = Sublayer(ATTENTION, "pre", ("attention_norm",))
MLP_SUBLAYER = Sublayer(MLP, "pre", ("feed_forward_norm",))
PARALLEL_EXPERTS = Sublayer(EXPERTS, "post", ("feed_forward_moe_norm",), parallel=True)


class AnyLayers(Llama):
    weights = modules.WeightTable(
        modules={
            Attention.kind: modules.attention(),
            Mlp.kind: modules.MLP,
            Experts.kind: replace(modules.EXPERTS, path="moe"),
        },
        norms={"pre": modules.PRE_NORMS, "post": {Experts.kind: ("moe_layernorm",)}},
    )


def model(*layers):
    return Architecture(8, 16, tuple(LayerSpec(layer, 1e-6) for layer in layers), 1e-6, False)


def mapped_names(arch, layer):
    """Return the pairs of tensor names in one layer, after checking both directions for gaps."""
    mappings = weight_mappings(AnyLayers(), arch, arch.vocab_size)
    check_coverage(mappings, [])
    check_coverage([mapping.reversed() for mapping in mappings], [])
    return {
        mapping.target.name.removeprefix(f"model.layers.{layer}."): mapping.source.name
        for mapping in mappings
        if mapping.layer == layer
    }


def differences(expected, actual):
    return summarize_mismatches(architecture_mismatches(expected, actual, "the other"))


def test_layers_with_one_sublayer():
    arch = model((MIXER_SUBLAYER,), (MLP_SUBLAYER,))
    assert keys.layer_types(arch) == ["full_attention", "mlp"]
    assert arch.describe_layers()["layer 1"] == f"pre-norm {MLP.describe()}"
    assert mapped_names(arch, 0) == {
        "self_attn.q_proj.weight": "blocks.0.attention.w_q.weight",
        "self_attn.k_proj.weight": "blocks.0.attention.w_k.weight",
        "self_attn.v_proj.weight": "blocks.0.attention.w_v.weight",
        "self_attn.o_proj.weight": "blocks.0.attention.w_out.weight",
        "input_layernorm.weight": "blocks.0.attention_norm.weight",
    }
    assert mapped_names(arch, 1) == {
        "mlp.gate_proj.weight": "blocks.1.feed_forward.w1.weight",
        "mlp.up_proj.weight": "blocks.1.feed_forward.w3.weight",
        "mlp.down_proj.weight": "blocks.1.feed_forward.w2.weight",
        "post_attention_layernorm.weight": "blocks.1.feed_forward_norm.weight",
    }


def test_a_layer_with_parallel_sublayers_and_two_norm_orders():
    arch = model((MIXER_SUBLAYER, MLP_SUBLAYER, PARALLEL_EXPERTS))
    assert "in parallel, post-norm 1 of 2 experts" in arch.describe_layers()["layer 0"]
    names = mapped_names(arch, 0)
    assert len(names) == 4 + 3 + 7 + 3
    assert names["mlp.up_proj.weight"] == "blocks.0.feed_forward.w3.weight"
    assert names["moe.experts.1.up_proj.weight"] == "blocks.0.feed_forward_moe.experts.mlp.w3"
    assert names["post_attention_layernorm.weight"] == "blocks.0.feed_forward_norm.weight"
    assert names["moe_layernorm.weight"] == "blocks.0.feed_forward_moe_norm.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"parallel": False}, "block.sublayers"),
        ({"norm_order": "pre"}, "block.name"),
        ({"part": replace(EXPERTS, top_k=2)}, "router.top_k"),
    ],
)
def test_a_change_in_the_third_sublayer_is_found(change, named):
    arch = model((MIXER_SUBLAYER, MLP_SUBLAYER, PARALLEL_EXPERTS))
    assert differences(arch, arch) == []
    other = model((MIXER_SUBLAYER, MLP_SUBLAYER, replace(PARALLEL_EXPERTS, **change)))
    (difference,) = differences(arch, other)
    assert named in difference


@pytest.mark.parametrize(
    "arch",
    [
        model((MIXER_SUBLAYER,), (MLP_SUBLAYER,)),
        model((MIXER_SUBLAYER, replace(MLP_SUBLAYER, parallel=True))),
    ],
    ids=["one sublayer", "parallel"],
)
def test_formats_without_such_layers_refuse_them(arch):
    mismatches = family_mismatches(family_named("llama"), arch)
    assert mismatches and all("block.sublayers" in mismatch.text for mismatch in mismatches)
    with raises_refusal("unsupported_model"):
        checked_native(arch)


@dataclass(frozen=True, kw_only=True)
class ClippedMlp(Mlp):
    limit: float = setting(
        "the limit", values.POSITIVE, field="clip", defaults={"FeedForward": 7.0}, hf_key="mlp_clip"
    )


def test_one_declaration_is_enough_for_a_new_setting():
    reader = SectionReader(field_tables(ClippedMlp, ClippedMlp.other_fields), [])
    part = ClippedMlp(intermediate_size=12, limit=3.0)
    block = part.write(8)
    assert block["feed_forward"]["clip"] == 3.0
    assert ClippedMlp.read(block, reader) == part and not reader.unsupported
    del block["feed_forward"]["clip"]
    with_default = ClippedMlp.read(block, reader)
    assert differences(
        model((Sublayer(part, "pre"),)), model((Sublayer(with_default, "pre"),))
    ) == ["layer 0: feed_forward.clip is 3.0, but the other has 7.0"]

    part_keys = PartKeys(ClippedMlp)
    config = part_keys.write(part)
    assert config == {"intermediate_size": 12, "mlp_clip": 3.0}
    assert part_keys.read(HfConfig(config, {})) == part
    with raises_refusal("unsupported_model") as raised:
        part_keys.read(HfConfig(config | {"mlp_clip": -1}, {}))
    assert "mlp_clip" in raised.value.cause


def test_parity_finds_a_settings_key():
    assert setting_for_parity("original_top_k").hf_key == "original_num_experts_per_tok"
    assert setting_for_parity("norm_order") is None


NEW_FAMILY = """
from olmo_hybrid.convert.families.llama import Llama
from olmo_hybrid.convert.families.registry import register

@register
class Alpaca(Llama):
    model_type = "alpaca"
"""


def test_adding_a_file_adds_a_family(tmp_path, monkeypatch):
    (tmp_path / "alpaca.py").write_text(NEW_FAMILY)
    monkeypatch.setattr(registry, "FAMILIES", list(registry.FAMILIES))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    assert not families.is_known_type("alpaca")
    families.import_families()
    del sys.modules[f"{families.__name__}.alpaca"]
    assert type(family_named("alpaca")).__name__ == "Alpaca"
