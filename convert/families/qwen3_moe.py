"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in some or all layers."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, SLIDING, Config
from olmo_hybrid.convert.families.modules import EXPERTS, MLP, PRE_NORMS, attention
from olmo_hybrid.convert.families.router_losses import QWEN_RECIPE
from olmo_hybrid.convert.parts import Attention, Experts, Mlp
from olmo_hybrid.convert.settings import values as v

_EXPERT_WIDTH = "moe_intermediate_size"


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    free_keys = ("intermediate_size", "decoder_sparse_step", "mlp_only_layers")
    modules: ClassVar = {
        Attention.kind: attention(windows=True),
        Experts.kind: EXPERTS,
        Mlp.kind: MLP,
    }
    optional = (Mlp.kind,)
    norms: ClassVar = {"pre": PRE_NORMS}
    loss_recipe = QWEN_RECIPE

    def write(self, arch: Architecture) -> Config:
        experts, dense = arch.parts(Experts)[0], arch.parts(Mlp)
        return {
            **super().write(arch),
            **keys.write_rope(arch.parts(Attention)),
            **keys.write_experts(experts, _EXPERT_WIDTH),
            "intermediate_size": (dense[0] if dense else experts).width,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [n for n, layer in enumerate(arch.layers) if layer.mlp in dense],
            "use_sliding_window": keys.first_window(arch) is not None,
            "sliding_window": keys.first_window(arch),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        slides = config.get("use_sliding_window", v.FLAG) and config.get(
            "sliding_window", v.LENGTH, None
        )
        mixer = keys.read_attention(config, "per head", SLIDING if slides else FULL)
        dense = config.get("mlp_only_layers", v.any_number_of(v.TOKEN_ID), [])
        step, experts = (
            config.get("decoder_sparse_step", v.SIZE),
            keys.read_experts(config, self.loss_recipe, _EXPERT_WIDTH),
        )
        mlps = (
            keys.read_mlp(config) if n in dense or (n + 1) % step else experts for n in range(count)
        )
        return [keys.make_layer(config, mixer, mlp, "pre") for mlp in mlps]
