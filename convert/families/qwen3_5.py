"""Qwen3.5's text model: GatedDeltaNet and gated attention, with norm gains stored minus one."""

from dataclasses import replace
from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Attention, DeltaNet, Layer
from ..family import Config, Family, full_every, layer_types, read_delta_net, write_delta_net
from ..hf_config import HfConfig
from ..rope import Rope
from ..rules import MLP, Rule, Rules

DELTA_NET = (
    Rule(tuple(f"attention.w_{x}.weight" for x in "qkv"), "linear_attn.in_proj_qkv.weight"),
    Rule(tuple(f"attention.{x}_conv1d.weight" for x in "qkv"), "linear_attn.conv1d.weight"),
    Rule("attention.w_a.weight", "linear_attn.in_proj_a.weight"),
    Rule("attention.w_b.weight", "linear_attn.in_proj_b.weight"),
    Rule("attention.w_g.weight", "linear_attn.in_proj_z.weight"),
    Rule("attention.w_out.weight", "linear_attn.out_proj.weight"),
    Rule("attention.o_norm.weight", "linear_attn.norm.weight"),
    Rule("attention.A_log", "linear_attn.A_log"),
    Rule("attention.dt_bias", "linear_attn.dt_bias"),
)
GATED_ATTENTION = (
    Rule(("attention.w_q.*", "attention.w_g.*"), "self_attn.q_proj.*", by_head=True),
    Rule("attention.w_k.*", "self_attn.k_proj.*"),
    Rule("attention.w_v.*", "self_attn.v_proj.*"),
    Rule("attention.w_out.*", "self_attn.o_proj.*"),
    Rule("attention.q_norm.weight", "self_attn.q_norm.weight", shift=-1),
    Rule("attention.k_norm.weight", "self_attn.k_norm.weight", shift=-1),
)
NORMS = (
    Rule("attention_norm.weight", "input_layernorm.weight", shift=-1),
    Rule("feed_forward_norm.weight", "post_attention_layernorm.weight", shift=-1),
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
    qk_norm = "per head"
    final_norm_shift = -1.0
    wrapper_type = "qwen3_5"
    unused_tensors = ("model.visual.", "mtp.")

    def claims(self, arch: Architecture) -> bool:
        gated = any(part.gated and part.qk_norm == self.qk_norm for part in arch.parts(Attention))
        return (
            gated
            and bool(arch.parts(DeltaNet))
            and not any(layer.post_norm for layer in arch.layers)
        )

    def rules(self, layer: Layer) -> Rules:
        return (
            *(DELTA_NET if isinstance(layer.mixer, DeltaNet) else GATED_ATTENTION),
            *MLP,
            *NORMS,
        )

    def write(self, arch: Architecture) -> Config:
        config = super().write(arch) | write_delta_net(arch.parts(DeltaNet)[0])
        # Left out, it would be a quarter.
        partial = {
            "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0)
        }
        return (
            config
            | partial
            | {
                "rope_parameters": config["rope_parameters"] | partial,
                "layer_types": layer_types(arch, windows=False),
            }
        )

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        usual = full_every(
            config.get("full_attention_interval", v.SIZE, 4), count, "linear_attention"
        )
        eps = config.get("rms_norm_eps", v.EPSILON)
        linear = self.layer(config, read_delta_net(config, negative_eigenvalues=False, eps=eps))
        full = self.layer(config, replace(self.read_attention(config), gated=True))
        types = config.layer_types(usual, "linear_attention", "full_attention")
        return [linear if kind == "linear_attention" else full for kind in types]

    def read_rope(self, config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
        return config.rope(config.flat_rope_parameters(), head_dim, partial=True)
