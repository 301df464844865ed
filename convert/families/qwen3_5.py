"""Qwen3.5's text model: GatedDeltaNet and gated attention, with norm gains stored minus one."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, LINEAR, Config
from olmo_hybrid.convert.families.modules import CONVOLUTIONS, DELTA_NET, MLP, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, DeltaNet, Mlp
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.weights.rules import WeightRule

_DELTA_NET = replace(
    DELTA_NET,
    rules=(
        WeightRule(tuple(f"w_{letter}.weight" for letter in "qkv"), "in_proj_qkv.weight"),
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
_PLAIN_ATTENTION = attention(norm_shift=-1)
_GATED_ATTENTION = replace(
    _PLAIN_ATTENTION,
    rules=(WeightRule(("w_q.*", "w_g.*"), "q_proj.*", by_head=True), *_PLAIN_ATTENTION.rules[1:]),
)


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
    modules: ClassVar = {Attention.kind: _GATED_ATTENTION, DeltaNet.kind: _DELTA_NET, Mlp.kind: MLP}
    norms: ClassVar = {"pre": PRE_NORMS}
    norm_shift = -1.0
    eps_attributes: ClassVar = {"norm_eps": "eps", "qk_norm_eps": "eps"}
    wrapper_type = "qwen3_5"
    renamed: ClassVar = {r"^model\.language_model\.": "model."}
    unused_tensors = ("model.visual.", "mtp.")

    def write(self, arch: Architecture) -> Config:
        rope = keys.write_rope(arch.parts(Attention))
        # Left out, it would be a quarter.
        partial = {
            "partial_rotary_factor": rope["rope_parameters"].get("partial_rotary_factor", 1.0)
        }
        return {
            **super().write(arch),
            **keys.write_delta_net(arch.parts(DeltaNet)[0]),
            **keys.write_mlp(arch.parts(Mlp)[0]),
            **rope,
            **partial,
            "rope_parameters": rope["rope_parameters"] | partial,
            "layer_types": keys.layer_types(arch, windows=False),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        usual = keys.full_every(config.get("full_attention_interval", v.SIZE, 4), count, LINEAR)
        eps, mlp = config.get("rms_norm_eps", v.EPSILON), keys.read_mlp(config)
        mixers = {
            LINEAR: keys.read_delta_net(config, negative_eigenvalues=False, eps=eps),
            FULL: replace(keys.read_attention(config, "per head", rope=_rope), gate="elementwise"),
        }
        types = config.layer_types(usual, *mixers)
        return [keys.make_layer(config, mixers[kind], mlp, "pre") for kind in types]


def _rope(config: HfConfig, head_dim: int, sliding: bool) -> Rope:
    return config.rope(config.flat_rope_parameters(), head_dim, partial=True)
