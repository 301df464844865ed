"""OLMo 3.5, in OLMo-core's `olmo3moe` format: KDA and attention, with latent experts."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.custom_code import Bundle, Upstream
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, LINEAR, SLIDING, Config
from olmo_hybrid.convert.families.modules import (
    CONVOLUTIONS,
    EXPERTS,
    MLP,
    POST_NORMS,
    ModuleSpec,
    attention,
)
from olmo_hybrid.convert.families.router_losses import OLMO_3_5_RECIPE, read_router_losses
from olmo_hybrid.convert.parts import Attention, Experts, FusedExperts, FusedMlp, Kda, Mlp
from olmo_hybrid.convert.parts.experts import Latent
from olmo_hybrid.convert.parts.fused_experts import Emo
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.weights.rules import WeightRule

_PLAIN_ATTENTION = attention(windows=True)
_ATTENTION = replace(
    _PLAIN_ATTENTION,
    class_suffix="MoeAttention",
    rules=(
        *_PLAIN_ATTENTION.rules,
        WeightRule("w_g.*", "g_proj.*"),
        WeightRule("ssmax_scale", "ssmax_scale"),
    ),
    setting_attributes=_PLAIN_ATTENTION.setting_attributes
    | {"attention_gate": ("gate_type",), "scalable_softmax": ("ssmax_scale",)},
)
_KDA = ModuleSpec(
    "self_attn",
    "KimiDeltaAttention",
    (
        *(WeightRule(f"w_{letter}.weight", f"{letter}_proj.weight") for letter in "qkv"),
        WeightRule("w_b.weight", "beta_proj.weight"),
        WeightRule("w_out.weight", "o_proj.weight"),
        *(WeightRule(f"{x}_proj_{n}.*", f"{x}_proj_{n}.*") for x in "fg" for n in (1, 2)),
        *(WeightRule(name, name) for name in (*CONVOLUTIONS, "o_norm.weight", "A_log", "dt_bias")),
    ),
    setting_attributes={
        "output_norm_eps": ("o_norm",),
        "output_gate": ("o_norm.activation",),
        "negative_eigenvalues": ("allow_neg_eigval",),
    },
)
_EXPERTS = ModuleSpec(
    "mlp",
    "SparseMLP",
    (
        WeightRule("router.weight", "router.gate.weight"),
        *EXPERTS.rules[1:],
        *(
            WeightRule(f"latent_{end}.*", f"latent_{end}.*")
            for end in ("down_proj", "up_proj_input_norm", "up_proj")
        ),
        *(WeightRule(f"shared.{rule.native}", f"shared_expert.{rule.hf}") for rule in MLP.rules),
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
_FOUR_NORMS = (
    "pre_attention_layernorm",
    POST_NORMS[0],
    "pre_feedforward_layernorm",
    POST_NORMS[1],
)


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
    modules: ClassVar = {
        Attention.kind: _ATTENTION,
        Kda.kind: _KDA,
        Mlp.kind: replace(MLP, class_suffix="DenseMLP"),
        Experts.kind: _EXPERTS,
    }
    optional = (Kda.kind, Mlp.kind, Experts.kind)
    norms: ClassVar = {"peri": _FOUR_NORMS, "post": POST_NORMS}
    embed_norm = "model.embed_norm"
    loss_recipe = OLMO_3_5_RECIPE
    eps_attributes: ClassVar = {"output_norm_eps": "eps"}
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
        mlps, kdas, routed = arch.parts(Mlp), arch.parts(Kda), arch.parts(Experts)
        config = super().write(arch) | _write_attention(arch)
        config |= {
            "hidden_act": v.HF_ACTIVATIONS[(mlps or routed)[0].activation][0],
            "layer_types": keys.layer_types(arch),
            "use_peri_ln": arch.layers[0].order == "peri",
            "embed_scale": float(arch.embed_scale),
            "embed_norm": arch.embed_eps is not None,
            "dense_layers_indices": [n for n, layer in enumerate(arch.layers) if layer.mlp in mlps],
        }
        if mlps:
            config["dense_mlp_intermediate_size"] = mlps[0].width
            config["dense_layers_use_shared_expert"] = bool(arch.parts(FusedMlp))
        if kdas:
            config |= keys.write_delta_net(kdas[0])
            config["linear_allow_neg_eigval"] = kdas[0].negative_eigenvalues
            config["linear_norm_eps"] = float(kdas[0].eps)
        return config | (_write_experts(routed[0]) if routed else {})

    def read(self, stored: Config) -> Architecture:
        arch, config = super().read(stored), self.view(stored)
        eps = arch.final_eps if config.get("embed_norm", v.FLAG, False) else None
        return replace(arch, embed_scale=config.get("embed_scale", v.POSITIVE, 1.0), embed_eps=eps)

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        types = config.layer_types(keys.full_every(2, count, SLIDING), LINEAR, SLIDING, FULL)
        mixers = {
            kind: _read_kda(config) if kind == LINEAR else _read_attention(config, kind)
            for kind in set(types)
        }
        dense = config.get("dense_layers_indices", v.any_number_of(v.TOKEN_ID), [0])
        kinds = {n in dense for n in range(count)}
        mlps = {
            is_dense: _read_mlp(config) if is_dense else _read_experts(config) for is_dense in kinds
        }
        order = "peri" if config.get("use_peri_ln", v.FLAG, False) else "post"
        return [
            keys.make_layer(config, mixers[kind], mlps[n in dense], order)
            for n, kind in enumerate(types)
        ]

    def is_offered(self, arch: Architecture) -> bool:
        # It could express some other models, but their users expect a stock class or a refusal.
        return bool(arch.parts(Kda) or arch.parts(FusedExperts) or arch.parts(FusedMlp))


def _write_attention(arch: Architecture) -> Config:
    layers = arch.parts(Attention)
    mixer, parameters = layers[0], keys.rope_parameters(layers)
    rope = {"rope_theta": parameters["rope_theta"], "rope_parameters": parameters}
    if any(other.rope != mixer.rope for other in layers):
        # OLMo-core's class wants an entry for every type of layer, even one without RoPE.
        by_type = keys.write_rope_by_type(arch)
        entries = {
            kind: by_type["rope_parameters"].get(kind, parameters)
            for kind in keys.layer_types(arch)
        }
        rope = {"rope_theta": by_type["rope_theta"], "rope_parameters": entries}
    return (rope if mixer.rope else dict.fromkeys(rope)) | {
        "use_rope": mixer.rope is not None,
        "attention_hidden_size": mixer.heads * mixer.head_dim,
        "use_head_qk_norm": mixer.qk_norm == "per head",
        "qk_norm_per_head_gains": mixer.own_gains,
        "scalable_softmax": mixer.scalable_softmax,
        "attention_gate_type": mixer.gate,
        "sliding_window": keys.first_window(arch),
    }


def _read_attention(config: HfConfig, layer_type: str) -> Attention:
    def rope(config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
        given = config.get("rope_parameters", v.OBJECT, None) or config.get(
            "rope_scaling", v.OBJECT, {}
        )
        if not config.get("use_rope", v.FLAG):
            return None
        own = HfConfig(given, {}, "rope_parameters.").get(layer_type, v.OBJECT, given)
        return config.rope({"rope_theta": config.get("rope_theta", v.THETA, None)} | own, head_dim)

    per_head = config.get("use_head_qk_norm", v.FLAG, False)
    if config.stored.get("head_dim") is None:
        width = config.get("attention_hidden_size", v.SIZE, config.get("hidden_size", v.SIZE))
        config = config.updated(head_dim=width // config.get("num_attention_heads", v.HEADS))
    return replace(
        keys.read_attention(config, "per head" if per_head else "over all heads", layer_type, rope),
        gate=config.get("attention_gate_type", v.one_of("elementwise", "headwise"), None),
        own_gains=config.get("qk_norm_per_head_gains", v.FLAG, False),
        scalable_softmax=config.get("scalable_softmax", v.FLAG, False),
    )


def _read_kda(config: HfConfig) -> Kda:
    heads = config.get("linear_num_key_heads", v.HEADS)
    return Kda(
        heads,
        config.get("linear_num_value_heads", v.HEADS, heads),
        config.get("linear_key_head_dim", v.HEAD_DIM),
        config.get("linear_value_head_dim", v.SIZE),
        config.get("linear_conv_kernel_dim", v.HEAD_DIM, 4),
        config.get("linear_allow_neg_eigval", v.FLAG, False),
        config.get("linear_norm_eps", v.EPSILON, 1e-5),
    )


def _read_mlp(config: HfConfig) -> Mlp:
    stored_as = FusedMlp if config.get("dense_layers_use_shared_expert", v.FLAG, False) else Mlp
    return stored_as(config.get("dense_mlp_intermediate_size", v.SIZE), False, config.activation())


def _write_experts(experts: Experts) -> Config:
    latent, emo = experts.latent, getattr(experts, "emo", None)
    return {
        "moe_intermediate_size": experts.width,
        "n_routed_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "original_num_experts_per_tok": experts.original_top_k,
        "gating_function": experts.gating,
        "normalize_expert_weights": experts.normalize and float(experts.normalize),
        "restore_weight_scale": experts.restores_scale,
        "shared_expert_intermediate_size": experts.shared_width,
        "latent_moe_dim": latent.width if latent else None,
        "latent_moe_bias": bool(latent and latent.bias),
        "latent_moe_up_proj_input_norm": bool(latent and latent.eps is not None),
        "global_load_balancing": getattr(experts, "balances_globally", False),
        **{f"emo_{name}": getattr(emo, name, None) for name in Emo._fields},
    }


def _read_experts(config: HfConfig) -> FusedExperts:
    latent = None
    if width := config.get("latent_moe_dim", v.SIZE, None):
        normed = config.get("latent_moe_up_proj_input_norm", v.FLAG, False)
        eps = config.get("rms_norm_eps", v.EPSILON) if normed else None
        latent = Latent(width, config.get("latent_moe_bias", v.FLAG, False), eps)
    emo = [config.get(f"emo_{name}", v.TOKEN_ID, None) for name in Emo._fields]
    count = config.get("n_routed_experts", v.EXPERTS)
    return FusedExperts(
        config.get("moe_intermediate_size", v.SIZE),
        count,
        config.get("num_experts_per_tok", v.EXPERTS),
        config.get("normalize_expert_weights", v.POSITIVE, None),
        config.activation(),
        gating=config.get("gating_function", v.one_of("softmax", "sigmoid"), "softmax"),
        restores_scale=config.get("restore_weight_scale", v.FLAG),
        original_top_k=config.get("original_num_experts_per_tok", v.EXPERTS, None),
        shared_width=config.get("shared_expert_intermediate_size", v.SIZE, None),
        latent=latent,
        losses=read_router_losses(config, OLMO_3_5_RECIPE),
        # transformers routes over all the experts, whatever the evaluation pool says.
        emo=None if None in emo[:3] else Emo(emo[0], emo[1], emo[2], count),
        balances_globally=config.get("global_load_balancing", v.FLAG, False),
    )
