"""OLMo 3.5, in OLMo-core's `olmo3moe` format: KDA and attention, with latent experts."""

from dataclasses import replace
from functools import cache
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.custom_code import Bundle, ModelCode, Upstream
from olmo_hybrid.convert.families import keys, olmo_core_modules, rope_keys
from olmo_hybrid.convert.families.family import Family, Loading
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.keys import (
    ATTENTION_KEYS,
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    KDA,
    MLP,
    POST_NORMS,
    WeightTable,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.families.router_losses import (
    OLMO_3_5_RECIPE,
    read_emo,
    read_router_losses,
    write_emo,
)
from olmo_hybrid.convert.parts import Attention, Experts, FusedExperts, FusedMlp, Kda, Mlp
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS, PER_HEAD
from olmo_hybrid.convert.parts.part import FULL, LINEAR, SLIDING
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values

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
            Attention.kind: olmo_core_modules.ATTENTION,
            Kda.kind: replace(olmo_core_modules.KDA, path="self_attn"),
            Mlp.kind: olmo_core_modules.MLP,
            Experts.kind: olmo_core_modules.EXPERTS,
        },
        norms={"peri": olmo_core_modules.PERI_NORMS, "post": POST_NORMS},
        optional_kinds=(Kda.kind, Mlp.kind, Experts.kind),
        embed_norm=olmo_core_modules.EMBED_NORM,
    )
    loss_recipe = OLMO_3_5_RECIPE
    bundle: ClassVar[ModelCode] = Bundle.of(model_type, "Olmo3Moe", "Olmo3MoeBaseModel")

    def variant_for(self, auto_map: object) -> Family:
        for variant in (_SingleFile(), _InOlmoCore()):
            if auto_map == variant.bundle.auto_map:
                return variant
        return self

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


class _SingleFile(Olmo3Moe):
    """The exports of release 0.2.0. Their files are alike, but their code has other modules."""

    weights = replace(
        Olmo3Moe.weights,
        modules={
            Attention.kind: replace(
                olmo_core_modules.ATTENTION,
                class_suffix="MoeAttention",
                setting_attributes=olmo_core_modules.ATTENTION.setting_attributes
                | {"rope": ("head_dim",)},
            ),
            Kda.kind: KDA,
            Mlp.kind: replace(MLP, class_suffix="DenseMLP"),
            Experts.kind: replace(
                olmo_core_modules.EXPERTS,
                class_suffix="SparseMLP",
                setting_attributes=olmo_core_modules.ROUTER_ATTRIBUTES,
            ),
        },
    )
    loading = Loading(eps_attributes={"output_norm_eps": "eps"})
    bundle: ClassVar[ModelCode] = Bundle.single_file(Olmo3Moe.model_type, "Olmo3Moe")


class _InOlmoCore(_SingleFile):
    """The exports of OLMo-core's own converter, whose code has the same modules as that."""

    bundle = Upstream(
        {
            "AutoConfig": "configuration_olmo3moe.Olmo3MoeConfig",
            "AutoModelForCausalLM": "modeling_olmo3moe.Olmo3MoeForCausalLM",
        },
        package="olmo_core.nn.moe.v2.hf",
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
    return config | write_emo(experts)


def _read_experts(config: HfConfig) -> FusedExperts:
    latent_bias = False
    latent_norm_eps = None
    if config.get("latent_moe_dim", values.SIZE, None):
        latent_bias = config.get("latent_moe_bias", values.FLAG, False)
        if config.get("latent_moe_up_proj_input_norm", values.FLAG, False):
            latent_norm_eps = config.get("rms_norm_eps", values.EPSILON)
    return _EXPERTS_KEYS.read(
        config,
        latent_bias=latent_bias,
        latent_norm_eps=latent_norm_eps,
        losses=read_router_losses(config, OLMO_3_5_RECIPE),
        emo=read_emo(config, config.get("n_routed_experts", values.EXPERTS)),
    )
