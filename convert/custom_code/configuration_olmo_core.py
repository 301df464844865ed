"""The configuration of a language model from OLMo-core, which describes each of its layers.

Written by olmo-hybrid (Apache-2.0). It needs transformers 5.12 or later, and no torch.
"""

from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"

SettingsT = TypeVar("SettingsT")


@dataclass(frozen=True, kw_only=True)
class NormSettings:
    """A normalization layer."""

    kind: Literal["rms"] = "rms"
    eps: float
    name: str | None = None
    """Its attribute name in the layer. Only the norms before and after a sublayer have one."""


@dataclass(frozen=True, kw_only=True)
class ModuleSettings:
    """The base class for the settings of a mixer or an MLP."""

    kind: ClassVar[str]
    """Modeling code must compare this, and not use `isinstance`: transformers imports one copy of
    this file for the config and another for the model."""

    @property
    def layer_type(self) -> str | None:
        """Return the kind of cache that a mixer needs, or `None` if this is not a mixer."""
        return None


@dataclass(frozen=True, kw_only=True)
class AttentionSettings(ModuleSettings):
    """Causal softmax attention."""

    kind = "attention"

    num_heads: int
    num_key_value_heads: int
    head_dim: int
    bias: bool = False
    qk_norm: NormSettings | None = None
    qk_norm_per_head: bool = False
    """Whether the QK norm acts on each head separately, and not on all heads together."""
    qk_norm_per_head_weights: bool = False
    """Whether each head also has its own norm weights."""
    scalable_softmax: bool = False
    gate: Literal["elementwise", "headwise", None] = None
    sliding_window: int | None = None
    """How many tokens a token sees, including itself. `None` means all earlier tokens."""
    rope_parameters: dict[str, Any] | None = None
    """The same keys as in any transformers config. `None` means no RoPE."""
    query_pre_attn_scalar: float | None = None
    """Scores are divided by its square root. `None` means `head_dim`."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide the number of attention heads.")
        if self.qk_norm_per_head_weights and not self.qk_norm_per_head:
            raise ValueError("QK norm weights for each head need a QK norm for each head.")

    @property
    def layer_type(self) -> str:
        return FULL_ATTENTION if self.sliding_window is None else SLIDING_ATTENTION


@dataclass(frozen=True, kw_only=True)
class DeltaRuleSettings(ModuleSettings):
    """The settings that the two kinds of linear attention with the delta rule share."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_size: int = 4
    conv_activation: str = "silu"
    allow_neg_eigval: bool = False
    norm_eps: float = 1e-5

    @property
    def layer_type(self) -> str:
        return LINEAR_ATTENTION


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSettings(DeltaRuleSettings):
    """GatedDeltaNet, which has one decay for each head."""

    kind = "gated_delta_net"


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttentionSettings(DeltaRuleSettings):
    """Kimi Delta Attention, which has one decay for each key channel."""

    kind = "kimi_delta_attention"


@dataclass(frozen=True, kw_only=True)
class MLPSettings(ModuleSettings):
    """A gated MLP."""

    kind = "mlp"

    intermediate_size: int
    bias: bool = False
    activation: str = "silu"


@dataclass(frozen=True, kw_only=True)
class MoeSettings(ModuleSettings):
    """A mixture of experts."""

    kind = "moe"

    intermediate_size: int
    num_experts: int
    top_k: int
    activation: str = "silu"
    gating_function: Literal["softmax", "sigmoid"] = "softmax"
    normalize_expert_weights: float | None = None
    """The p of the p-norm by which the weights of a token's experts are divided."""
    restore_weight_scale: bool = False
    """Whether those weights are then multiplied by `top_k`."""
    original_top_k: int | None = None
    """If it is set, the weights are also multiplied by `sqrt(original_top_k / top_k)`."""
    shared_intermediate_size: int | None = None
    latent_dim: int | None = None
    """If it is set, the routed experts work in a space of this size."""
    latent_bias: bool = False
    latent_norm: NormSettings | None = None
    """The norm before the projection out of the latent space."""


MODULE_SETTINGS: dict[str, type[ModuleSettings]] = {
    settings_class.kind: settings_class
    for settings_class in (
        AttentionSettings,
        GatedDeltaNetSettings,
        KimiDeltaAttentionSettings,
        MLPSettings,
        MoeSettings,
    )
}


@dataclass(frozen=True, kw_only=True)
class SublayerSettings:
    """A module with its norms: `hidden_states + post_norm(module(pre_norm(hidden_states)))`."""

    name: str
    """The module's attribute name in the layer, and so the prefix of its tensors' names."""
    module: ModuleSettings
    pre_norm: NormSettings | None = None
    post_norm: NormSettings | None = None
    parallel: bool = False
    """Whether it reads the same input as the previous sublayer, and not that one's result."""

    @property
    def norms(self) -> list[NormSettings]:
        return [norm for norm in (self.pre_norm, self.post_norm) if norm is not None]


LayerSettings = tuple[SublayerSettings, ...]


def read_settings(settings_class: type[SettingsT], values: Any, path: str) -> SettingsT:
    """Return the settings in one object of config.json. Error messages call that object `path`."""
    if not isinstance(values, dict):
        raise ValueError(f"{path} must be an object, not {values!r}.")
    values = dict(values)
    chosen_class: Any = settings_class
    if settings_class is ModuleSettings:
        kind = values.pop("kind", None)
        _require_choice(kind, tuple(MODULE_SETTINGS), f"{path}.kind")
        chosen_class = MODULE_SETTINGS[kind]

    arguments = {}
    for field in fields(chosen_class):
        if field.name in values:
            value = values.pop(field.name)
            arguments[field.name] = _read_value(field.type, value, f"{path}.{field.name}")
        elif field.default is MISSING:
            raise ValueError(f"{path}.{field.name} is missing.")
    if values:
        raise ValueError(f"{path} has unknown settings: {', '.join(values)}.")
    return chosen_class(**arguments)


def _read_value(annotation: Any, value: Any, path: str) -> Any:
    if annotation is ModuleSettings:
        return read_settings(ModuleSettings, value, path)
    if annotation == NormSettings | None and value is not None:
        return read_settings(NormSettings, value, path)
    if get_origin(annotation) is Literal:
        _require_choice(value, get_args(annotation), path)
    return value


def _require_choice(value: Any, choices: tuple[Any, ...], path: str) -> None:
    if value not in choices:
        raise ValueError(f"{path} must be one of {choices}, not {value!r}.")


def _read_block(sublayers: list[Any], path: str) -> LayerSettings:
    block = tuple(
        read_settings(SublayerSettings, sublayer, f"{path}[{index}]")
        for index, sublayer in enumerate(sublayers)
    )
    names = [norm.name for sublayer in block for norm in sublayer.norms]
    names += [sublayer.name for sublayer in block]
    if None in names or len(set(names)) < len(names):
        raise ValueError(f"Each module and each norm in {path} needs a name of its own.")
    return block


# The entry of `layer_types`, which selects a layer's cache, for the sorted types of its mixers.
_LAYER_TYPES: dict[tuple[str, ...], str] = {
    (): "moe",  # The only name that transformers accepts for a layer that needs no cache.
    (FULL_ATTENTION,): FULL_ATTENTION,
    (SLIDING_ATTENTION,): SLIDING_ATTENTION,
    (LINEAR_ATTENTION,): LINEAR_ATTENTION,
    (FULL_ATTENTION, LINEAR_ATTENTION): "hybrid",
    (LINEAR_ATTENTION, SLIDING_ATTENTION): "hybrid_sliding",
}


def _layer_type(layer: LayerSettings) -> str:
    mixer_types = [sublayer.module.layer_type for sublayer in layer]
    key = tuple(sorted(mixer_type for mixer_type in mixer_types if mixer_type is not None))
    if key not in _LAYER_TYPES:
        raise ValueError(
            f"transformers has no cache for a layer with the mixers {key}. "
            "Put them in separate layers."
        )
    return _LAYER_TYPES[key]


def _summarize(layers: list[LayerSettings]) -> dict[str, Any]:
    """Return the usual top-level keys, which transformers' caches and other tools read."""
    modules = [sublayer.module for layer in layers for sublayer in layer]
    attentions = [module for module in modules if isinstance(module, AttentionSettings)]
    windows = [module.sliding_window for module in attentions if module.sliding_window]
    first = attentions[0] if attentions else None
    layer_types = [_layer_type(layer) for layer in layers]
    if not attentions:
        # `generate` asks the cache for its length, which only attention knows, unless every
        # layer has this type.
        layer_types = [LINEAR_ATTENTION] * len(layers)
    return {
        "layer_types": layer_types,
        "num_attention_heads": first.num_heads if first else None,
        "num_key_value_heads": first.num_key_value_heads if first else None,
        "head_dim": first.head_dim if first else None,
        # The cache keeps this many tokens in every sliding layer, so it must be the largest.
        "sliding_window": max(windows, default=None),
    }


@strict
class OlmoCoreBaseConfig(PreTrainedConfig):
    """The keys that every model built from these layers has. A subclass describes the layers."""

    keys_to_ignore_at_inference = ["cache", "past_key_values"]
    # Norms and gates act across heads, so every rank gathers all the heads of a mixer.
    base_model_tp_plan = {
        "layers.*.self_attn.q_proj": "colwise_gather_output",
        "layers.*.self_attn.k_proj": "colwise_gather_output",
        "layers.*.self_attn.v_proj": "colwise_gather_output",
        "layers.*.self_attn.o_proj": "rowwise_split_input",
        "layers.*.linear_attn.q_proj": "colwise_gather_output",
        "layers.*.linear_attn.k_proj": "colwise_gather_output",
        "layers.*.linear_attn.v_proj": "colwise_gather_output",
        "layers.*.linear_attn.g_proj": "colwise_gather_output",
        "layers.*.linear_attn.o_proj": "rowwise_split_input",
        "layers.*.mlp.gate_proj": "colwise",
        "layers.*.mlp.up_proj": "colwise",
        "layers.*.mlp.down_proj": "rowwise",
        "layers.*.mlp.shared_expert.gate_proj": "colwise",
        "layers.*.mlp.shared_expert.up_proj": "colwise",
        "layers.*.mlp.shared_expert.down_proj": "rowwise",
        "layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "layers.*.mlp.experts.down_proj": "rowwise",
        "layers.*.mlp.experts": "moe_tp_experts",
    }
    base_model_pp_plan = {
        "embed_tokens": (["input_ids"], ["inputs_embeds"]),
        "layers": (["hidden_states", "attention_mask"], ["hidden_states"]),
        "norm": (["hidden_states"], ["hidden_states"]),
    }

    vocab_size: int = 50304
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    layer_types: list[str] | None = None
    max_position_embeddings: int = 2048
    embed_scale: float | int = 1.0
    tie_word_embeddings: bool = False
    attention_dropout: float | int = 0.0
    classifier_dropout: float | int = 0.1
    initializer_range: float = 0.02
    use_cache: bool = True
    output_router_logits: bool = False
    router_aux_loss_coef: float | int = 0.01
    """The weight of each layer's load-balancing loss."""
    router_z_loss_coef: float | int = 0.0
    """The weight of each layer's router z-loss."""
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def layer_settings(self) -> list[LayerSettings]:
        """Return the sublayers of each layer."""
        raise NotImplementedError

    @property
    def embed_norm_settings(self) -> NormSettings | None:
        """Return the norm after the scaled embeddings, if there is one."""
        raise NotImplementedError

    @property
    def final_norm_settings(self) -> NormSettings | None:
        """Return the norm after the last layer, if there is one."""
        raise NotImplementedError


@strict
class OlmoCoreConfig(OlmoCoreBaseConfig):
    """The configuration of any language model from OLMo-core.

    Args:
        blocks: The distinct kinds of layer, by name. Each is a list of `SublayerSettings`.
        block_pattern: Names from `blocks`. The pattern repeats until every layer has one.
        embed_norm: The `NormSettings` of the norm after the scaled embeddings, or `None`.
        final_norm: The `NormSettings` of the norm after the last layer, or `None`.

    `layer_types`, `sliding_window` (the largest) and the first attention layer's
    `num_attention_heads`, `num_key_value_heads` and `head_dim` follow from `blocks`.
    To change them, change `blocks`.
    """

    model_type = "olmo_core"

    blocks: dict | None = None
    block_pattern: list[str] | None = None
    embed_norm: dict | None = None
    final_norm: dict | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    sliding_window: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.blocks is None:
            # transformers also makes a config without arguments, to find the default values.
            self.blocks = {"empty": []}
        if self.block_pattern is None:
            self.block_pattern = list(self.blocks)
        for key, value in _summarize(self._read_layers()).items():
            if getattr(self, key) is None:
                setattr(self, key, value)
        super().__post_init__(**kwargs)
        self._check_summary(self._read_layers())

    @property
    def layer_settings(self) -> list[LayerSettings]:
        layers = self._read_layers()
        # `from_pretrained` may have overridden some keys since the config was made.
        self._check_summary(layers)
        return layers

    @property
    def embed_norm_settings(self) -> NormSettings | None:
        return _read_value(NormSettings | None, self.embed_norm, "embed_norm")

    @property
    def final_norm_settings(self) -> NormSettings | None:
        return _read_value(NormSettings | None, self.final_norm, "final_norm")

    def _read_layers(self) -> list[LayerSettings]:
        if not self.blocks or not self.block_pattern:
            raise ValueError("blocks and block_pattern must not be empty.")
        blocks = {name: _read_block(block, f"blocks.{name}") for name, block in self.blocks.items()}
        pattern = []
        for name in self.block_pattern:
            _require_choice(name, tuple(blocks), "Each entry of block_pattern")
            pattern.append(blocks[name])
        return [pattern[index % len(pattern)] for index in range(self.num_hidden_layers)]

    def _check_summary(self, layers: list[LayerSettings]) -> None:
        """Raise if a top-level key has been changed, since the layers would ignore that."""
        for key, value in {**_summarize(layers), "rope_parameters": None}.items():
            actual = getattr(self, key, None)
            if actual != value:
                raise ValueError(
                    f"{key} is {actual}, but must be {value} for these blocks. "
                    "This model takes the settings of its layers from `blocks`: change them there."
                )


__all__ = ["OlmoCoreConfig"]
