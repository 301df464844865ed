"""Qwen3.5's text model: GatedDeltaNet and gated attention, with norm weights stored minus one."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family, Loading
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.keys import (
    ATTENTION_KEYS,
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    CONVOLUTIONS,
    DELTA_NET,
    MLP,
    PRE_NORMS,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, DeltaNet, Mlp
from olmo_hybrid.convert.parts.attention import PER_HEAD
from olmo_hybrid.convert.parts.part import FULL, LINEAR
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.weights.rules import WeightRule

_DELTA_NET = replace(
    DELTA_NET,
    rules=(
        WeightRule(("w_q.weight", "w_k.weight", "w_v.weight"), "in_proj_qkv.weight"),
        WeightRule(CONVOLUTIONS, "conv1d.weight"),
        WeightRule("w_a.weight", "in_proj_a.weight"),
        WeightRule("w_b.weight", "in_proj_b.weight"),
        WeightRule("w_g.weight", "in_proj_z.weight"),
        WeightRule("w_out.weight", "out_proj.weight"),
        WeightRule("o_norm.weight", "norm.weight"),
        WeightRule("A_log", "A_log"),
        WeightRule("dt_bias", "dt_bias"),
    ),
    fused={},
    setting_attributes={"conv_activation": ("activation",), "output_norm_eps": ("norm",)},
    fixed={"negative_eigenvalues": False},
)
_GATED_ATTENTION = replace(
    attention(),
    rules=(
        WeightRule(("w_q.*", "w_g.*"), "q_proj.*", by_head=True),
        WeightRule("w_k.*", "k_proj.*"),
        WeightRule("w_v.*", "v_proj.*"),
        WeightRule("w_out.*", "o_proj.*"),
        WeightRule("q_norm.weight", "q_norm.weight", shift=-1),
        WeightRule("k_norm.weight", "k_norm.weight", shift=-1),
    ),
)
_DELTA_NET_KEYS = PartKeys(
    DeltaNet,
    shared={"conv_activation": "hidden_act", "norm_eps": "rms_norm_eps"},
    fixed={"allow_neg_eigval": False},
)
_ATTENTION_KEYS = replace(ATTENTION_KEYS, fixed={"gate": "elementwise"})


@register
class Qwen35(Family):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    weights = WeightTable(
        modules={Attention.kind: _GATED_ATTENTION, DeltaNet.kind: _DELTA_NET, Mlp.kind: MLP},
        norms={"pre": PRE_NORMS},
        norm_shift=-1.0,
    )
    loading = Loading(
        wrapper_type="qwen3_5",
        renamed={r"^model\.language_model\.": "model."},
        unused_tensors=("model.visual.", "mtp."),
        eps_attributes={"norm_eps": "eps", "qk_norm_eps": "eps"},
    )

    def write(self, arch: Architecture) -> Config:
        rope = rope_keys.write_rope(arch.parts(Attention))
        # It is always written, because its default is 0.25.
        rotary_factor = rope["rope_parameters"].get("partial_rotary_factor", 1.0)
        return {
            **keys.write_model(self, arch),
            **_DELTA_NET_KEYS.write(arch.parts(DeltaNet)[0]),
            **MLP_KEYS.write(arch.parts(Mlp)[0]),
            **rope,
            "partial_rotary_factor": rotary_factor,
            "rope_parameters": rope["rope_parameters"] | {"partial_rotary_factor": rotary_factor},
            "layer_types": keys.layer_types(arch, windows=False),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        mlp = MLP_KEYS.read(config)
        full_attention = keys.read_attention(config, PER_HEAD, FULL, _read_rope, _ATTENTION_KEYS)
        layers = {
            LINEAR: keys.make_layer(config, "pre", _DELTA_NET_KEYS.read(config), mlp),
            FULL: keys.make_layer(config, "pre", full_attention, mlp),
        }
        period = config.get("full_attention_interval", values.SIZE, 4)
        default_types = keys.full_attention_every(period, config.num_layers, LINEAR)
        layer_types = config.layer_types(default_types, LINEAR, FULL)
        return keys.read_model(config, [layers[layer_type] for layer_type in layer_types])


def _read_rope(config: HfConfig, head_dim: int, layer_type: str) -> Rope:
    parameters = rope_keys.flat_rope_parameters(config)
    return rope_keys.parse_rope(config, parameters, head_dim, partial=True)
