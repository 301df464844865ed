"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in some or all layers."""

from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.keys import EXPERTS_KEYS, MLP_KEYS
from olmo_hybrid.convert.families.modules import EXPERTS, MLP, PRE_NORMS, WeightTable, attention
from olmo_hybrid.convert.families.qwen3 import uses_sliding_window
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.families.router_losses import QWEN_RECIPE
from olmo_hybrid.convert.parts import Attention, Experts, Mlp
from olmo_hybrid.convert.parts.attention import PER_HEAD
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.settings import values


@register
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
    weights = WeightTable(
        modules={Attention.kind: attention(windows=True), Experts.kind: EXPERTS, Mlp.kind: MLP},
        norms={"pre": PRE_NORMS},
        optional_kinds=(Mlp.kind,),
    )
    free_keys = ("intermediate_size", "decoder_sparse_step", "mlp_only_layers")
    loss_recipe = QWEN_RECIPE

    def write(self, arch: Architecture) -> Config:
        experts = arch.parts(Experts)[0]
        mlps = arch.parts(Mlp)
        return {
            **keys.write_model(self, arch),
            **rope_keys.write_rope(arch.parts(Attention)),
            **keys.write_experts(experts, EXPERTS_KEYS),
            "intermediate_size": mlps[0].intermediate_size if mlps else experts.intermediate_size,
            "decoder_sparse_step": 1,
            "mlp_only_layers": keys.dense_layer_indices(arch),
            "use_sliding_window": keys.first_window(arch) is not None,
            "sliding_window": keys.first_window(arch),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        layer_type = SLIDING if uses_sliding_window(config) else FULL
        mixer = keys.read_attention(config, PER_HEAD, layer_type)
        dense_layers = config.get("mlp_only_layers", values.any_number_of(values.INDEX), [])
        sparse_step = config.get("decoder_sparse_step", values.SIZE)
        experts = keys.read_experts(config, EXPERTS_KEYS, self.loss_recipe)
        layers = []
        for index in range(config.num_layers):
            is_dense = index in dense_layers or (index + 1) % sparse_step != 0
            mlp = MLP_KEYS.read(config) if is_dense else experts
            layers.append(keys.make_layer(config, "pre", mixer, mlp))
        return keys.read_model(config, layers)
