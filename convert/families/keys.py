"""The config keys that most families share, for use in a family's `write` and `read`."""

from dataclasses import replace

from olmo_hybrid.convert.architecture import Architecture, LayerSpec, Sublayer
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.rope_keys import RopeReader, read_rope
from olmo_hybrid.convert.families.router_losses import read_router_losses, write_router_losses
from olmo_hybrid.convert.parts import Attention, Experts, Mlp, Part
from olmo_hybrid.convert.parts.experts import RouterLosses
from olmo_hybrid.convert.parts.part import FULL, SLIDING
from olmo_hybrid.convert.settings import values

ATTENTION_KEYS = PartKeys(Attention, shared={"qk_norm_eps": "rms_norm_eps"})
MLP_KEYS = PartKeys(Mlp, features=("activation",))
EXPERTS_KEYS = PartKeys(Experts, features=("activation",))
OLMOE_EXPERTS_KEYS = replace(EXPERTS_KEYS, renamed={"intermediate_size": "intermediate_size"})


def write_identity_and_sizes(family: Family, arch: Architecture) -> Config:
    """Return the keys that every family has."""
    config: Config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.hidden_size,
        "num_hidden_layers": len(arch.layers),
        "tie_word_embeddings": arch.tie_word_embeddings,
        "use_cache": True,
    }
    if family.bundle:
        config["auto_map"] = family.bundle.auto_map
    return config


def write_model(family: Family, arch: Architecture) -> Config:
    """Return the keys that most families have. Where layers differ, the first one is written."""
    config = write_identity_and_sizes(family, arch)
    config["rms_norm_eps"] = float(arch.layers[0].norm_eps)
    attentions = arch.parts(Attention)
    if attentions:
        config |= ATTENTION_KEYS.write(attentions[0])
        config["attention_dropout"] = 0.0
    if arch.parts(Experts):
        config |= write_router_losses(arch, family.loss_recipe)
    return config


def read_model(
    config: HfConfig, layers: list[LayerSpec], final_norm_eps: float | None = None
) -> Architecture:
    """Return the model with these layers, reading the keys that every family has.

    Args:
        config: The model's config.
        layers: Its layers.
        final_norm_eps: The final norm's epsilon, if that is not `rms_norm_eps`.
    """
    config.get("is_causal", values.ValueType("true", lambda value: value is True), True)
    config.require_unset("per_layer_config")
    if final_norm_eps is None:
        final_norm_eps = config.get("rms_norm_eps", values.EPSILON)
    return Architecture(
        hidden_size=config.get("hidden_size", values.SIZE),
        vocab_size=config.get("vocab_size", values.SIZE),
        layers=tuple(layers),
        final_norm_eps=final_norm_eps,
        tie_word_embeddings=config.get("tie_word_embeddings", values.FLAG, False),
    )


def make_layer(config: HfConfig, norm_order: str, *parts: Part) -> LayerSpec:
    """Return a layer that runs `parts` one after another, all with the same norm order."""
    sublayers = tuple(Sublayer(part, norm_order) for part in parts)
    return LayerSpec(sublayers, config.get("rms_norm_eps", values.EPSILON))


def layer_types(arch: Architecture, *, windows: bool = True) -> list[str]:
    """Return `layer_types`. For a family without `windows`, all attention counts as full."""
    types = [layer.layer_type for layer in arch.layers]
    if windows:
        return types
    return [FULL if layer_type == SLIDING else layer_type for layer_type in types]


def full_attention_every(period: int, num_layers: int, other_type: str) -> list[str]:
    """Return `layer_types` in which the last of every `period` layers has full attention."""
    return [other_type if (index + 1) % period else FULL for index in range(num_layers)]


def first_window(arch: Architecture) -> int | None:
    """Return the size of the first sliding window, if any layer has one."""
    for attention in arch.parts(Attention):
        if attention.sliding_window:
            return attention.sliding_window
    return None


def dense_layer_indices(arch: Architecture) -> list[int]:
    """Return the layers that have a dense MLP."""
    return [index for index, layer in enumerate(arch.layers) if layer.parts(Mlp)]


def read_attention(
    config: HfConfig,
    qk_norm: str | None,
    layer_type: str = FULL,
    rope_reader: RopeReader = read_rope,
    part_keys: PartKeys[Attention] = ATTENTION_KEYS,
) -> Attention:
    """Read the attention of one layer type.

    Args:
        config: The model's config.
        qk_norm: The kind of QK norm that the family has.
        layer_type: Full or sliding attention.
        rope_reader: How the family reads RoPE.
        part_keys: The family's keys for the other settings.
    """
    num_heads = config.get("num_attention_heads", values.HEADS)
    hidden_size = config.get("hidden_size", values.SIZE)
    head_dim = config.get("head_dim", values.HEAD_DIM, hidden_size // num_heads)
    window = config.get("sliding_window", values.LENGTH) if layer_type == SLIDING else None
    return part_keys.read(
        config,
        num_key_value_heads=config.get("num_key_value_heads", values.HEADS, num_heads),
        head_dim=head_dim,
        qk_norm=qk_norm,
        sliding_window=window,
        rope=rope_reader(config, head_dim, layer_type),
    )


def write_experts(experts: Experts, part_keys: PartKeys[Experts]) -> Config:
    """Return the keys of transformers' usual mixture of experts."""
    config = part_keys.write(experts)
    config["norm_topk_prob"] = experts.normalize_expert_weights is not None
    return config


def read_experts(
    config: HfConfig, part_keys: PartKeys[Experts], loss_recipe: RouterLosses
) -> Experts:
    """Read transformers' usual mixture of experts."""
    num_experts = config.get("num_local_experts", values.EXPERTS, None)
    if num_experts is None:
        num_experts = config.get("num_experts", values.EXPERTS)
    return part_keys.read(
        config,
        num_experts=num_experts,
        normalize_expert_weights=1.0 if config.get("norm_topk_prob", values.FLAG) else None,
        losses=read_router_losses(config, loss_recipe),
    )
