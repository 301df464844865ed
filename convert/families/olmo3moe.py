"""OLMo 3.5, in OLMo-core's `olmo3moe` format: KDA and attention, with latent experts."""

from dataclasses import replace
from functools import cache
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.custom_code import Bundle, Upstream
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family, Loading
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.keys import (
    ATTENTION_KEYS,
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    EXPERT_RULES,
    KDA,
    MLP,
    POST_NORMS,
    ModuleSpec,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.families.router_losses import (
    OLMO_3_5_RECIPE,
    read_router_losses,
)
from olmo_hybrid.convert.parts import Attention, Experts, FusedExperts, FusedMlp, Kda, Mlp
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS, PER_HEAD
from olmo_hybrid.convert.parts.fused_experts import Emo
from olmo_hybrid.convert.parts.part import FULL, LINEAR, SLIDING
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.weights.rules import WeightRule

_USUAL_ATTENTION = attention(windows=True)
_ATTENTION = ModuleSpec(
    "self_attn",
    "MoeAttention",
    rules=(
        *_USUAL_ATTENTION.rules,
        WeightRule("w_g.*", "g_proj.*"),
        WeightRule("ssmax_scale", "ssmax_scale"),
    ),
    setting_attributes={
        **_USUAL_ATTENTION.setting_attributes,
        "attention_gate": ("gate_type",),
        "scalable_softmax": ("ssmax_scale",),
    },
)
_EXPERTS = ModuleSpec(
    "mlp",
    "SparseMLP",
    rules=(
        WeightRule("router.weight", "router.gate.weight"),
        *EXPERT_RULES,
        WeightRule("latent_down_proj.*", "latent_down_proj.*"),
        WeightRule("latent_up_proj_input_norm.*", "latent_up_proj_input_norm.*"),
        WeightRule("latent_up_proj.*", "latent_up_proj.*"),
        WeightRule("shared.w1.*", "shared_expert.gate_proj.*"),
        WeightRule("shared.w3.*", "shared_expert.up_proj.*"),
        WeightRule("shared.w2.*", "shared_expert.down_proj.*"),
    ),
    setting_attributes={
        "gating_function": ("router.gating_function",),
        "routing_norm": ("router.normalize_expert_weights",),
        "restore_weight_scale": ("router.restore_weight_scale",),
        "original_top_k": ("router.original_num_experts_per_tok",),
    },
    router="router",
    experts="experts",
)

_ATTENTION_KEYS = replace(
    ATTENTION_KEYS, features=("qk_norm_per_head_weights", "scalable_softmax", "gate")
)
_KDA_KEYS = PartKeys(Kda)
_MLP_KEYS = replace(MLP_KEYS, renamed={"intermediate_size": "dense_mlp_intermediate_size"})
_EXPERTS_KEYS = PartKeys(
    FusedExperts,
    renamed={"num_experts": "n_routed_experts"},
    features=(
        "activation",
        "gating_function",
        "normalize_expert_weights",
        "restore_weight_scale",
        "original_top_k",
        "shared_intermediate_size",
        "latent_dim",
        "latent_bias",
        "global_load_balancing",
    ),
)


@register
class Olmo3Moe(Family):
    model_type = "olmo3moe"
    class_name = "Olmo3MoeForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
        "sliding_window": 4096,
        "use_rope": True,
        "normalize_expert_weights": 1.0,
        "restore_weight_scale": True,
        "shared_expert_intermediate_size": 2048,
        "attention_hidden_size": 4096,
    }
    weights = WeightTable(
        modules={
            Attention.kind: _ATTENTION,
            Kda.kind: KDA,
            Mlp.kind: replace(MLP, class_suffix="DenseMLP"),
            Experts.kind: _EXPERTS,
        },
        norms={
            "peri": {
                "mixer": ("pre_attention_layernorm", "post_attention_layernorm"),
                "mlp": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
            },
            "post": POST_NORMS,
        },
        optional_kinds=(Kda.kind, Mlp.kind, Experts.kind),
        embed_norm="model.embed_norm",
    )
    loading = Loading(eps_attributes={"output_norm_eps": "eps"})
    loss_recipe = OLMO_3_5_RECIPE
    bundle = Bundle(
        "modeling_olmo3moe",
        "Olmo3Moe",
        released=("dace330bdf0c9f48a441f019437be438139031bf542eff9b90ff49b291d7c559",),
        upstream=Upstream(
            "olmo_core.nn.moe.v2.hf",
            {
                "AutoConfig": "configuration_olmo3moe.Olmo3MoeConfig",
                "AutoModelForCausalLM": "modeling_olmo3moe.Olmo3MoeForCausalLM",
            },
        ),
    )

    def write(self, arch: Architecture) -> Config:
        config = {
            **keys.write_model(self, arch),
            **_write_attention(arch),
            "layer_types": keys.layer_types(arch),
            "use_peri_ln": arch.layers[0].norm_orders == ["peri"],
            "embed_scale": float(arch.embed_scale),
            "embed_norm": arch.embed_norm_eps is not None,
            "dense_layers_indices": keys.dense_layer_indices(arch),
        }
        if arch.parts(Kda):
            config |= _KDA_KEYS.write(arch.parts(Kda)[0])
        if arch.parts(Experts):
            config |= _write_experts(arch.parts(Experts)[0])
        if arch.parts(Mlp):
            config |= _MLP_KEYS.write(arch.parts(Mlp)[0])
            config["dense_layers_use_shared_expert"] = bool(arch.parts(FusedMlp))
        return config

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        default_types = keys.full_attention_every(2, config.num_layers, SLIDING)
        layer_types = config.layer_types(default_types, LINEAR, SLIDING, FULL)
        dense_layers = config.get("dense_layers_indices", values.any_number_of(values.INDEX), [0])
        norm_order = "peri" if config.get("use_peri_ln", values.FLAG, False) else "post"

        @cache
        def read_layer(layer_type: str, is_dense: bool) -> LayerSpec:
            mixer = (
                _read_kda(config) if layer_type == LINEAR else _read_attention(config, layer_type)
            )
            mlp = _read_mlp(config) if is_dense else _read_experts(config)
            return keys.make_layer(config, norm_order, mixer, mlp)

        layers = [
            read_layer(layer_type, index in dense_layers)
            for index, layer_type in enumerate(layer_types)
        ]
        arch = keys.read_model(config, layers)
        has_embed_norm = config.get("embed_norm", values.FLAG, False)
        return replace(
            arch,
            embed_scale=config.get("embed_scale", values.POSITIVE, 1.0),
            embed_norm_eps=arch.final_norm_eps if has_embed_norm else None,
        )


def _write_attention(arch: Architecture) -> Config:
    first = arch.parts(Attention)[0]
    return {
        **_ATTENTION_KEYS.write(first),
        **_write_rope(arch),
        "use_rope": first.rope is not None,
        "attention_hidden_size": first.num_heads * first.head_dim,
        "use_head_qk_norm": first.qk_norm == PER_HEAD,
        "sliding_window": keys.first_window(arch),
    }


def _write_rope(arch: Architecture) -> Config:
    attentions = arch.parts(Attention)
    rope = attentions[0].rope
    if rope is None:
        return {"rope_theta": None, "rope_parameters": None}
    if all(other.rope == rope for other in attentions):
        return {"rope_theta": rope.parameters["rope_theta"], "rope_parameters": rope.parameters}
    by_type = rope_keys.write_rope_by_type(arch)
    # OLMo-core's class needs an entry for every layer type, even for one that has no RoPE.
    parameters = {
        layer_type: by_type["rope_parameters"].get(layer_type, rope.parameters)
        for layer_type in keys.layer_types(arch)
    }
    return {"rope_theta": by_type["rope_theta"], "rope_parameters": parameters}


def _read_attention(config: HfConfig, layer_type: str) -> Attention:
    if config.stored.get("head_dim") is None:
        hidden_size = config.get("hidden_size", values.SIZE)
        attention_size = config.get("attention_hidden_size", values.SIZE, hidden_size)
        head_dim = attention_size // config.get("num_attention_heads", values.HEADS)
        config = HfConfig(config.stored | {"head_dim": head_dim}, config.defaults)
    qk_norm = PER_HEAD if config.get("use_head_qk_norm", values.FLAG, False) else OVER_ALL_HEADS
    return keys.read_attention(config, qk_norm, layer_type, _read_rope, _ATTENTION_KEYS)


def _read_rope(config: HfConfig, head_dim: int, layer_type: str) -> Rope | None:
    given = config.get("rope_parameters", values.OBJECT, None)
    if not given:
        given = config.get("rope_scaling", values.OBJECT, {})
    if not config.get("use_rope", values.FLAG):
        return None
    parameters = {"rope_theta": config.get("rope_theta", values.THETA, None)}
    parameters |= HfConfig(given, {}, "rope_parameters.").get(layer_type, values.OBJECT, given)
    return rope_keys.parse_rope(config, parameters, head_dim)


def _read_kda(config: HfConfig) -> Kda:
    num_key_heads = config.get("linear_num_key_heads", values.HEADS)
    num_value_heads = config.get("linear_num_value_heads", values.HEADS, num_key_heads)
    return _KDA_KEYS.read(config, num_value_heads=num_value_heads)


def _read_mlp(config: HfConfig) -> Mlp:
    if config.get("dense_layers_use_shared_expert", values.FLAG, False):
        return replace(_MLP_KEYS, part_class=FusedMlp).read(config)
    return _MLP_KEYS.read(config)


def _write_experts(experts: Experts) -> Config:
    config = _EXPERTS_KEYS.write(experts)
    config["latent_moe_up_proj_input_norm"] = experts.latent_norm_eps is not None
    emo = experts.emo if isinstance(experts, FusedExperts) else None
    for name in Emo._fields:
        config[f"emo_{name}"] = getattr(emo, name) if emo else None
    return config


def _read_experts(config: HfConfig) -> FusedExperts:
    latent_bias = False
    latent_norm_eps = None
    if config.get("latent_moe_dim", values.SIZE, None):
        latent_bias = config.get("latent_moe_bias", values.FLAG, False)
        if config.get("latent_moe_up_proj_input_norm", values.FLAG, False):
            latent_norm_eps = config.get("rms_norm_eps", values.EPSILON)
    emo = {name: config.get(f"emo_{name}", values.INDEX, None) for name in Emo._fields}
    # transformers routes over all the experts, whatever the evaluation pool says.
    emo["eval_document_expert_pool"] = config.get("n_routed_experts", values.EXPERTS)
    return _EXPERTS_KEYS.read(
        config,
        latent_bias=latent_bias,
        latent_norm_eps=latent_norm_eps,
        losses=read_router_losses(config, OLMO_3_5_RECIPE),
        emo=None if None in emo.values() else Emo(**emo),
    )
