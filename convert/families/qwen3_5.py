"""Qwen3.5's text model: GatedDeltaNet and gated attention, with norm gains stored minus one."""

from dataclasses import replace
from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Layer
from ..hf.config import HfConfig
from ..parts import Attention, DeltaNet, Mlp
from ..parts.rope import Rope
from ..weights.rules import Rule
from . import keys
from .family import Family
from .keys import FULL, LINEAR, Config
from .modules import CONVOLUTIONS, DELTA_NET, MLP, PRE_NORMS, attention

_DELTA_NET = replace(
    DELTA_NET,
    rules=(
        Rule(tuple(f"w_{letter}.weight" for letter in "qkv"), "in_proj_qkv.weight"),
        Rule(CONVOLUTIONS, "conv1d.weight"),
        Rule("w_a.weight", "in_proj_a.weight"),
        Rule("w_b.weight", "in_proj_b.weight"),
        Rule("w_g.weight", "in_proj_z.weight"),
        Rule("w_out.weight", "out_proj.weight"),
        Rule("o_norm.weight", "norm.weight"),
        Rule("A_log", "A_log"),
        Rule("dt_bias", "dt_bias"),
    ),
    fused={},
    knobs={"conv_activation": ("activation",), "output_norm_eps": ("norm",)},
    fixed={"negative_eigenvalues": False},
)
_PLAIN_ATTENTION = attention(norm_shift=-1)
_GATED_ATTENTION = replace(
    _PLAIN_ATTENTION,
    rules=(Rule(("w_q.*", "w_g.*"), "q_proj.*", by_head=True), *_PLAIN_ATTENTION.rules[1:]),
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

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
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
