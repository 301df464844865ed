"""The configuration of OLMo 3.5, with the keys of OLMo-core's `olmo3moe`.

Written by olmo-hybrid (Apache-2.0). It needs transformers 5.12 or later, and no torch.
"""

from typing import Any

from huggingface_hub.dataclasses import strict

from .configuration_olmo_core import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    SLIDING_ATTENTION,
    AttentionSettings,
    KimiDeltaAttentionSettings,
    LayerSettings,
    MLPSettings,
    ModuleSettings,
    MoeSettings,
    NormSettings,
    OlmoCoreBaseConfig,
    SublayerSettings,
    read_settings,
)


@strict
class Olmo3MoeConfig(OlmoCoreBaseConfig):
    """Kimi Delta Attention and softmax attention, each followed by a mixture of experts or an MLP.

    The defaults are OLMo-core's. Every sublayer has a norm after it, and with `use_peri_ln` also
    one before it.
    """

    model_type = "olmo3moe"
    # Here both kinds of mixer are called `self_attn`.
    base_model_tp_plan = {
        pattern: style
        for pattern, style in OlmoCoreBaseConfig.base_model_tp_plan.items()
        if ".linear_attn." not in pattern
    }

    rms_norm_eps: float = 1e-5
    use_peri_ln: bool = False
    embed_norm: bool = False

    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    attention_hidden_size: int | None = 4096
    head_dim: int | None = None
    attention_bias: bool = False
    attention_gate_type: str | None = None
    use_head_qk_norm: bool = False
    qk_norm_per_head_gains: bool = False
    scalable_softmax: bool = False
    sliding_window: int | None = 4096
    use_rope: bool = True
    rope_parameters: dict | None = None

    linear_num_key_heads: int | None = None
    linear_num_value_heads: int | None = None
    linear_key_head_dim: int | None = None
    linear_value_head_dim: int | None = None
    linear_conv_kernel_dim: int = 4
    linear_allow_neg_eigval: bool = False
    linear_norm_eps: float = 1e-5

    hidden_act: str = "silu"
    dense_layers_indices: list[int] | None = None
    dense_mlp_intermediate_size: int | None = 11008
    moe_intermediate_size: int = 2048
    shared_expert_intermediate_size: int | None = 2048
    n_routed_experts: int = 64
    num_experts_per_tok: int = 4
    original_num_experts_per_tok: int | None = None
    gating_function: str = "softmax"
    normalize_expert_weights: float | int | None = 1.0
    restore_weight_scale: bool = True
    latent_moe_dim: int | None = None
    latent_moe_bias: bool = False
    latent_moe_up_proj_input_norm: bool = False

    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1

    def __post_init__(self, **kwargs: Any) -> None:
        if self.layer_types is None:
            self.layer_types = [
                FULL_ATTENTION if index % 2 else SLIDING_ATTENTION
                for index in range(self.num_hidden_layers)
            ]
        if self.dense_layers_indices is None:
            self.dense_layers_indices = [0]
        if self.head_dim is None:
            attention_size = self.attention_hidden_size or self.hidden_size
            self.head_dim = attention_size // self.num_attention_heads
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.linear_num_value_heads is None:
            self.linear_num_value_heads = self.linear_num_key_heads
        super().__post_init__(**kwargs)

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Fill in the RoPE settings, and keep those of each layer type apart in every release."""
        is_by_layer_type = any(
            key in (self.layer_types or []) for key in self.rope_parameters or {}
        )
        remaining = super().convert_rope_params_to_dict(**kwargs)
        if is_by_layer_type and self.rope_parameters:
            # transformers 5.12 adds `rope_theta` beside the layer types, and then sees one RoPE.
            self.rope_parameters.pop("rope_theta", None)
            self.rope_parameters.pop("rope_type", None)
        if "rope_theta" in kwargs:
            # transformers drops this key, but OLMo-core's config has it.
            remaining["rope_theta"] = kwargs["rope_theta"]
        return remaining

    @property
    def layer_settings(self) -> list[LayerSettings]:
        layer_types = self.layer_types or []
        if len(layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each of the num_hidden_layers layers.")
        layers: list[LayerSettings] = []
        for index, layer_type in enumerate(layer_types[: self.num_hidden_layers]):
            is_dense = index in (self.dense_layers_indices or [])
            mixer = self._sublayer("self_attn", "attention", self._mixer(layer_type))
            mlp = self._sublayer("mlp", "feedforward", self._mlp() if is_dense else self._moe())
            layers.append((mixer, mlp))
        return layers

    @property
    def embed_norm_settings(self) -> NormSettings | None:
        return NormSettings(eps=self.rms_norm_eps) if self.embed_norm else None

    @property
    def final_norm_settings(self) -> NormSettings:
        return NormSettings(eps=self.rms_norm_eps)

    def _sublayer(self, name: str, norm_name: str, module: dict[str, Any]) -> SublayerSettings:
        pre_norm = NormSettings(eps=self.rms_norm_eps, name=f"pre_{norm_name}_layernorm")
        return SublayerSettings(
            name=name,
            module=read_settings(ModuleSettings, module, name),
            pre_norm=pre_norm if self.use_peri_ln else None,
            post_norm=NormSettings(eps=self.rms_norm_eps, name=f"post_{norm_name}_layernorm"),
        )

    def _mixer(self, layer_type: str) -> dict[str, Any]:
        if layer_type == LINEAR_ATTENTION:
            return self._kimi_delta_attention()
        if layer_type in (FULL_ATTENTION, SLIDING_ATTENTION):
            return self._attention(layer_type)
        raise ValueError(f"olmo3moe has no layers of type {layer_type!r}.")

    def _attention(self, layer_type: str) -> dict[str, Any]:
        rope_parameters = None
        if self.use_rope and self.rope_parameters:
            rope_parameters = self.rope_parameters.get(layer_type, self.rope_parameters)
        return {
            "kind": AttentionSettings.kind,
            "num_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "bias": self.attention_bias,
            "qk_norm": {"eps": self.rms_norm_eps},
            "qk_norm_per_head": self.use_head_qk_norm,
            "qk_norm_per_head_weights": self.qk_norm_per_head_gains,
            "scalable_softmax": self.scalable_softmax,
            "gate": self.attention_gate_type,
            "sliding_window": self.sliding_window if layer_type == SLIDING_ATTENTION else None,
            "rope_parameters": rope_parameters,
        }

    def _kimi_delta_attention(self) -> dict[str, Any]:
        return {
            "kind": KimiDeltaAttentionSettings.kind,
            "num_key_heads": self.linear_num_key_heads,
            "num_value_heads": self.linear_num_value_heads,
            "key_head_dim": self.linear_key_head_dim,
            "value_head_dim": self.linear_value_head_dim,
            "conv_size": self.linear_conv_kernel_dim,
            "allow_neg_eigval": self.linear_allow_neg_eigval,
            "norm_eps": self.linear_norm_eps,
        }

    def _mlp(self) -> dict[str, Any]:
        return {
            "kind": MLPSettings.kind,
            "intermediate_size": self.dense_mlp_intermediate_size,
            "activation": self.hidden_act,
        }

    def _moe(self) -> dict[str, Any]:
        has_latent_norm = self.latent_moe_dim is not None and self.latent_moe_up_proj_input_norm
        return {
            "kind": MoeSettings.kind,
            "intermediate_size": self.moe_intermediate_size,
            "num_experts": self.n_routed_experts,
            "top_k": self.num_experts_per_tok,
            "activation": self.hidden_act,
            "gating_function": self.gating_function,
            "normalize_expert_weights": self.normalize_expert_weights,
            "restore_weight_scale": self.restore_weight_scale,
            "original_top_k": self.original_num_experts_per_tok,
            "shared_intermediate_size": self.shared_expert_intermediate_size,
            "latent_dim": self.latent_moe_dim,
            "latent_bias": self.latent_moe_bias,
            "latent_norm": {"eps": self.rms_norm_eps} if has_latent_norm else None,
        }


__all__ = ["Olmo3MoeConfig"]
