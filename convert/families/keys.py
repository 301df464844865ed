"""Config keys that several families spell alike, each written and read back."""

from collections.abc import Callable
from typing import Any

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.router_losses import read_router_losses
from olmo_hybrid.convert.parts import Attention, DeltaNet, Experts, Mlp, Part
from olmo_hybrid.convert.parts.experts import RouterLosses
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values as v

Config = dict[str, Any]
ReadRope = Callable[[HfConfig, int, bool], Rope | None]
"""Takes the config, the head size and whether the layer has a window."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def make_layer(config: HfConfig, mixer: Part, mlp: Part, order: str) -> LayerSpec:
    return LayerSpec.of(mixer, mlp, order, config.get("rms_norm_eps", v.EPSILON))


def layer_types(arch: Architecture, *, windows: bool = True) -> list[str]:
    types = [layer.mixer.layer_type for layer in arch.layers]
    return types if windows else [FULL if kind == SLIDING else kind for kind in types]


def full_every(period: int, count: int, others: str) -> list[str]:
    return [others if (index + 1) % period else FULL for index in range(count)]


def first_window(arch: Architecture) -> int | None:
    return next((part.window for part in arch.parts(Attention) if part.window), None)


def rope_parameters(layers: list[Attention]) -> Config:
    """Those of the first layer with RoPE. Where none has it, reading back shows the difference."""
    ropes = (attention.rope.parameters for attention in layers if attention.rope)
    return next(ropes, {"rope_type": "default", "rope_theta": 10_000.0})


def write_rope(layers: list[Attention]) -> Config:
    """In both spellings, since vLLM and mlx-lm look for the older, top-level keys."""
    parameters = rope_parameters(layers)
    config = {"rope_parameters": parameters, "rope_theta": parameters["rope_theta"]}
    if parameters["rope_type"] != "default":
        config["rope_scaling"] = {k: value for k, value in parameters.items() if k != "rope_theta"}
    return config


def read_rope(config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
    return config.rope(config.flat_rope_parameters(), head_dim)


def write_rope_by_type(arch: Architecture) -> Config:
    """The top-level keys are those of the full layers."""
    layers = arch.parts(Attention)
    sliding = [attention for attention in layers if attention.window]
    full = [attention for attention in layers if not attention.window] or sliding
    nested = {FULL: rope_parameters(full), SLIDING: rope_parameters(sliding or full)}
    return write_rope(full) | {"rope_parameters": nested}


def rope_by_type(sliding_theta: float) -> ReadRope:
    """A flat `rope_parameters` is lost, and the top-level keys reach only the full layers."""

    def read(config: HfConfig, head_dim: int, sliding: bool) -> Rope:
        nested = HfConfig(config.get("rope_parameters", v.OBJECT, {}), {}, "rope_parameters.")
        if sliding:
            given = {"rope_theta": sliding_theta} | nested.get(SLIDING, v.OBJECT, {})
        else:
            given = {"rope_theta": config.get("rope_theta", v.THETA)}
            given |= nested.get(FULL, v.OBJECT, {"rope_type": "default"})
            given |= config.get("rope_scaling", v.OBJECT, {})
        return config.rope(given, head_dim)

    return read


def read_attention(
    config: HfConfig, qk_norm: str, layer_type: str = FULL, rope: ReadRope = read_rope
) -> Attention:
    heads = config.get("num_attention_heads", v.HEADS)
    head_dim = config.get("head_dim", v.HEAD_DIM, config.get("hidden_size", v.SIZE) // heads)
    return Attention(
        heads,
        config.get("num_key_value_heads", v.HEADS, heads),
        head_dim,
        bias=config.get("attention_bias", v.FLAG),
        qk_norm=qk_norm,
        qk_eps=config.get("rms_norm_eps", v.EPSILON),
        gate=None,
        window=config.get("sliding_window", v.LENGTH) if layer_type == SLIDING else None,
        rope=rope(config, head_dim, layer_type == SLIDING),
    )


def write_delta_net(mixer: DeltaNet) -> Config:
    return {
        "linear_num_key_heads": mixer.key_heads,
        "linear_num_value_heads": mixer.value_heads,
        "linear_key_head_dim": mixer.key_dim,
        "linear_value_head_dim": mixer.value_dim,
        "linear_conv_kernel_dim": mixer.conv_size,
    }


def read_delta_net(config: HfConfig, *, negative_eigenvalues: bool, eps: float) -> DeltaNet:
    return DeltaNet(
        config.get("linear_num_key_heads", v.HEADS),
        config.get("linear_num_value_heads", v.HEADS),
        config.get("linear_key_head_dim", v.HEAD_DIM),
        config.get("linear_value_head_dim", v.SIZE),
        config.get("linear_conv_kernel_dim", v.HEAD_DIM, 4),
        negative_eigenvalues,
        eps,
        config.activation(),
    )


def write_mlp(mlp: Mlp, activation_key: str = "hidden_act") -> Config:
    return {"intermediate_size": mlp.width, activation_key: v.HF_ACTIVATIONS[mlp.activation][0]}


def read_mlp(config: HfConfig, activation_key: str = "hidden_act", *, bias: bool = False) -> Mlp:
    return Mlp(config.get("intermediate_size", v.SIZE), bias, config.activation(activation_key))


def write_experts(experts: Experts, width_key: str = "intermediate_size") -> Config:
    return {
        width_key: experts.width,
        "hidden_act": v.HF_ACTIVATIONS[experts.activation][0],
        "num_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "norm_topk_prob": experts.normalize is not None,
    }


def read_experts(
    config: HfConfig, loss_recipe: RouterLosses, width_key: str = "intermediate_size"
) -> Experts:
    alias = config.get("num_local_experts", v.EXPERTS, None)
    return Experts(
        config.get(width_key, v.SIZE),
        alias or config.get("num_experts", v.EXPERTS),
        config.get("num_experts_per_tok", v.EXPERTS),
        normalize=1.0 if config.get("norm_topk_prob", v.FLAG) else None,
        activation=config.activation(),
        losses=read_router_losses(config, loss_recipe),
    )
