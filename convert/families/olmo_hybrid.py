"""OLMo Hybrid: pre-norm GatedDeltaNet layers among post-norm attention layers."""

from typing import ClassVar

from olmo_hybrid.checkpoint.errors import Refusal, brief

from .. import values as v
from ..architecture import Architecture, Attention, DeltaNet, Layer
from ..family import (
    Config,
    Family,
    full_every,
    layer_types,
    read_delta_net,
    rope_parameters,
    write_delta_net,
)
from ..hf_config import HfConfig
from ..rope import Rope
from ..rules import ATTENTION, MLP, POST_NORMS, PRE_NORMS, Rule, Rules

DELTA_NET = (
    Rule("attention.w_q.weight", "linear_attn.q_proj.weight"),
    Rule("attention.w_k.weight", "linear_attn.k_proj.weight"),
    Rule("attention.w_v.weight", "linear_attn.v_proj.weight"),
    Rule("attention.w_a.weight", "linear_attn.a_proj.weight"),
    Rule("attention.w_b.weight", "linear_attn.b_proj.weight"),
    Rule("attention.w_g.weight", "linear_attn.g_proj.weight"),
    Rule("attention.w_out.weight", "linear_attn.o_proj.weight"),
    Rule("attention.q_conv1d.weight", "linear_attn.q_conv1d.weight"),
    Rule("attention.k_conv1d.weight", "linear_attn.k_conv1d.weight"),
    Rule("attention.v_conv1d.weight", "linear_attn.v_conv1d.weight"),
    Rule("attention.o_norm.weight", "linear_attn.o_norm.weight"),
    Rule("attention.A_log", "linear_attn.A_log"),
    Rule("attention.dt_bias", "linear_attn.dt_bias"),
)

# transformers has this as a constant, whatever rms_norm_eps says.
OUTPUT_NORM_EPS = 1e-5


class OlmoHybrid(Family):
    model_type = "olmo_hybrid"
    class_name = "OlmoHybridForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 65_536,
        "linear_allow_neg_eigval": True,
    }

    def claims(self, arch: Architecture) -> bool:
        return bool(arch.parts(DeltaNet))

    def rules(self, layer: Layer) -> Rules:
        if isinstance(layer.mixer, DeltaNet):
            return (*DELTA_NET, *MLP, *PRE_NORMS)
        return (*ATTENTION, *MLP, *POST_NORMS)

    def notes(self, arch: Architecture) -> list[str]:
        attention, notes = arch.parts(Attention)[0], super().notes(arch)
        if attention.head_dim != arch.width // attention.heads:
            notes.append(
                f"vLLM ignores head_dim ({attention.head_dim}) for olmo_hybrid. Use transformers."
            )
        if attention.bias:
            notes.append("vLLM ignores attention_bias for olmo_hybrid. Use transformers.")
        if attention.rope and attention.rope.scaled:
            notes.append(
                "mlx-lm ignores RoPE scaling for olmo_hybrid, so its outputs will be wrong."
            )
        return notes

    def write(self, arch: Architecture) -> Config:
        mixer = arch.parts(DeltaNet)[0]
        return {
            **super().write(arch),
            **write_delta_net(mixer),
            "linear_allow_neg_eigval": mixer.negative_eigenvalues,
            "layer_types": layer_types(arch, windows=False),
        }

    def write_rope(self, arch: Architecture) -> Config:
        layers = arch.parts(Attention)
        if any(attention.rope for attention in layers):
            return {"rope_parameters": rope_parameters(layers)}
        # A null `rope_parameters` would mean theta 10000.
        return {"rope_parameters": {"rope_type": "default", "rope_theta": None}}

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        if stored.get("rope_parameters") or stored.get("rope_scaling") or "rope_theta" in stored:
            return super().as_meant(stored, rope_theta)
        if rope_theta is None:
            raise Refusal(
                "The config has no rope_parameters, which is ambiguous. transformers runs that "
                "with theta 10000, but hybrids trained without RoPE have been published so. "
                "Pass --rope-theta none for no RoPE, or --rope-theta 10000."
            )
        try:
            theta = None if rope_theta.lower() == "none" else float(rope_theta)
        except ValueError:
            theta = 0.0
        if not (theta is None or v.THETA.accepts(theta)):
            raise Refusal(f"--rope-theta is {brief(rope_theta)}. Give none, or {v.THETA.wanted}.")
        note = "transformers runs the original folder with theta 10000, so parity with it fails."
        parameters = {"rope_type": "default", "rope_theta": theta}
        return stored | {"rope_parameters": parameters}, [] if theta == 10_000 else [note]

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        usual = full_every(min(4, count), count, "linear_attention")
        linear = self.layer(config, self.read_delta_net(config), post_norm=False)
        full = self.layer(config, self.read_attention(config), post_norm=True)
        types = config.layer_types(usual, "linear_attention", "full_attention")
        return [linear if kind == "linear_attention" else full for kind in types]

    def read_delta_net(self, config: HfConfig) -> DeltaNet:
        negative = config.get("linear_allow_neg_eigval", v.FLAG)
        return read_delta_net(config, negative_eigenvalues=negative, eps=OUTPUT_NORM_EPS)

    def read_rope(self, config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
        parameters = config.flat_rope_parameters()
        return None if parameters["rope_theta"] is None else config.rope(parameters, head_dim)
