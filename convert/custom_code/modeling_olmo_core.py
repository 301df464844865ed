"""A language model from OLMo-core, whose config describes each of its layers.

Written by olmo-hybrid (Apache-2.0). It needs torch, and transformers 5.24 or later.
To add a mixer, write its settings and its module, and enter them in `MODULE_SETTINGS` and
`MODULE_CLASSES`.
"""

from functools import cached_property, partial
from typing import Any, cast

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_layers import (
    GenericForSequenceClassification,
    GenericForTokenClassification,
    GradientCheckpointingLayer,
)
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from .configuration_olmo_core import (
    LINEAR_ATTENTION,
    AttentionSettings,
    GatedDeltaNetSettings,
    KimiDeltaAttentionSettings,
    LayerSettings,
    MLPSettings,
    MoeSettings,
    NormSettings,
    OlmoCoreBaseConfig,
    OlmoCoreConfig,
    SublayerSettings,
)
from .modeling_olmo_core_attention import OlmoCoreAttention
from .modeling_olmo_core_documents import Documents, find_documents
from .modeling_olmo_core_linear_attention import OlmoCoreGatedDeltaNet, OlmoCoreKimiDeltaAttention
from .modeling_olmo_core_masks import create_attention_arguments
from .modeling_olmo_core_mlp import (
    OlmoCoreMLP,
    OlmoCoreRouter,
    OlmoCoreSparseMoeBlock,
    default_experts_implementation,
    moe_settings,
    register_expert_conversions,
    router_losses,
)
from .modeling_olmo_core_norms import build_norm

# Earlier releases pass the cache under another name.
if Version(transformers.__version__) < Version("5.24.0.dev0"):
    raise ImportError("This model needs transformers 5.24 or later.")

MODULE_CLASSES: dict[str, type[nn.Module]] = {
    AttentionSettings.kind: OlmoCoreAttention,
    GatedDeltaNetSettings.kind: OlmoCoreGatedDeltaNet,
    KimiDeltaAttentionSettings.kind: OlmoCoreKimiDeltaAttention,
    MLPSettings.kind: OlmoCoreMLP,
    MoeSettings.kind: OlmoCoreSparseMoeBlock,
}


class OlmoCoreDecoderLayer(GradientCheckpointingLayer):
    """A list of sublayers, each of which adds its output to the residual stream."""

    def __init__(self, config: OlmoCoreBaseConfig, settings: LayerSettings, layer_idx: int) -> None:
        super().__init__()
        self.sublayers = settings
        for sublayer in settings:
            module_class = MODULE_CLASSES[sublayer.module.kind]
            self.add_module(sublayer.name, module_class(config, sublayer.module, layer_idx))
            for norm in sublayer.norms:
                self.add_module(str(norm.name), build_norm(norm, config.hidden_size))

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """Run the layer. The mixers receive `kwargs`, which include `documents` and `cache`."""
        sublayer_input = hidden_states
        for sublayer in self.sublayers:
            if not sublayer.parallel:
                sublayer_input = hidden_states
            hidden_states = hidden_states + self._run_sublayer(sublayer, sublayer_input, **kwargs)
        return hidden_states

    def _run_sublayer(
        self, sublayer: SublayerSettings, hidden_states: Tensor, **kwargs: Any
    ) -> Tensor:
        module = getattr(self, sublayer.name)
        hidden_states = self._apply_norm(sublayer.pre_norm, hidden_states)
        if sublayer.module.kind == AttentionSettings.kind:
            hidden_states, _ = module(hidden_states, **kwargs)
        elif sublayer.module.layer_type is not None:
            hidden_states = module(hidden_states, **kwargs)
        else:
            hidden_states = module(hidden_states)
        return self._apply_norm(sublayer.post_norm, hidden_states)

    def _apply_norm(self, norm: NormSettings | None, hidden_states: Tensor) -> Tensor:
        return hidden_states if norm is None else getattr(self, str(norm.name))(hidden_states)


class OlmoCorePreTrainedModel(PreTrainedModel):
    config: OlmoCoreConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["OlmoCoreDecoderLayer"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _can_record_outputs = {
        "hidden_states": OlmoCoreDecoderLayer,
        "attentions": OlmoCoreAttention,
        "router_logits": OutputRecorder(OlmoCoreRouter, index=0),
    }

    @cached_property
    def _is_stateful(self) -> bool:  # type: ignore[override]
        # A recurrent state cannot be rolled back, as assisted generation would need.
        return any(
            sublayer.module.layer_type == LINEAR_ATTENTION
            for layer in self.config.layer_settings
            for sublayer in layer
        )

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # transformers would look for the experts in this file only.
        return True

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        requested_experts = requested_experts or default_experts_implementation(self.config)
        return super().get_correct_experts_implementation(requested_experts)

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Any = checkpoint,
        every_n_layers: int = 1,
    ) -> None:
        if moe_settings(self.config):
            # Reentrant checkpointing would record the router logits without their gradients.
            gradient_checkpointing_func = partial(gradient_checkpointing_func, use_reentrant=False)
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func, every_n_layers)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        init_parameters = getattr(module, "init_parameters", None)
        if init_parameters is not None:
            init_parameters(self.config.initializer_range)


class OlmoCoreModel(OlmoCorePreTrainedModel):
    """The embeddings and the layers, without a head."""

    def __init__(self, config: OlmoCoreConfig) -> None:
        super().__init__(config)
        # There is no padding_idx: OLMo-core trains every row, and the padding token is often EOS.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_norm = None
        if config.embed_norm_settings is not None:
            self.embed_norm = build_norm(config.embed_norm_settings, config.hidden_size)
        self.layers = nn.ModuleList(
            OlmoCoreDecoderLayer(config, settings, layer_idx)
            for layer_idx, settings in enumerate(config.layer_settings)
        )
        self.norm: nn.Module = nn.Identity()
        if config.final_norm_settings is not None:
            self.norm = build_norm(config.final_norm_settings, config.hidden_size)
        self.gradient_checkpointing = False
        self.post_init()

    @capture_outputs
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """Return the hidden states. The arguments are those of any transformers decoder.

        `inputs_embeds` are the output of `embed_tokens`, before it is scaled and normalized.
        A row may hold several documents, which do not see each other. Mark them by restarting
        `position_ids`, or by `seq_idx` or `cu_seq_lens_q`, as `DataCollatorWithFlattening` does.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("You must specify exactly one of input_ids or inputs_embeds.")
        if not kwargs.get("is_causal", getattr(self.config, "is_causal", True)):
            raise ValueError("This model is always causal. Leave is_causal unset.")
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)
        hidden_states = inputs_embeds
        # A later stage of a pipeline lacks the first layer. Its `inputs_embeds` are hidden states.
        if not isinstance(self.layers[0], nn.Identity):
            hidden_states = hidden_states * self.config.embed_scale
            if self.embed_norm is not None:
                hidden_states = self.embed_norm(hidden_states)

        cache = self._prepare_cache(cache, use_cache)
        seq_idx = kwargs.pop("seq_idx", None)
        cu_seq_lens = kwargs.pop("cu_seq_lens_q", None)
        # Flash attention gets these from `documents`, so that all layers see the same boundaries.
        for name in ("cu_seq_lens_k", "max_length_q", "max_length_k"):
            kwargs.pop(name, None)
        documents = find_documents(
            hidden_states, attention_mask, position_ids, cache, seq_idx, cu_seq_lens
        )
        attention_arguments = self._create_attention_arguments(hidden_states, documents, cache)

        for layer, arguments in zip(self.layers, attention_arguments, strict=True):
            hidden_states = layer(
                hidden_states, documents=documents, cache=cache, **arguments, **kwargs
            )
        return MoeModelOutputWithPast(last_hidden_state=self.norm(hidden_states), cache=cache)

    def _prepare_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        is_checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None:
            if use_cache is None:
                use_cache = self.config.use_cache and not self.training
            return DynamicCache(config=self.config) if use_cache and not is_checkpointing else None
        if is_checkpointing:
            raise ValueError("Gradient checkpointing cannot use a cache. Turn one of them off.")
        if self._is_stateful and len(cache.layers) < len(self.layers):
            raise ValueError(
                "This cache has no place for the state of linear attention. "
                "Make it with DynamicCache(config=model.config)."
            )
        return cache

    def _create_attention_arguments(
        self, hidden_states: Tensor, documents: Documents, cache: Cache | None
    ) -> list[dict[str, Any]]:
        """Return the mask arguments of each layer. Layers with the same window share them."""
        by_window: dict[int | None, dict[str, Any]] = {}
        by_layer: list[dict[str, Any]] = []
        for layer in self.layers:
            arguments = {}
            for module in layer.children():
                if isinstance(module, OlmoCoreAttention):
                    window = module.sliding_window
                    if window not in by_window:
                        by_window[window] = create_attention_arguments(
                            self.config, hidden_states, documents, cache, module.layer_idx, window
                        )
                    arguments = by_window[window]
            by_layer.append(arguments)
        return by_layer


class OlmoCoreForCausalLM(OlmoCorePreTrainedModel, GenerationMixin):
    """The model with its language modeling head."""

    base_model_class = OlmoCoreModel
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}
    _pp_plan = {"lm_head": (["hidden_states"], ["logits"])}  # type: ignore[dict-item]

    def __init__(self, config: OlmoCoreConfig) -> None:
        super().__init__(config)
        self.model = self.base_model_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """Return the logits and, given `labels`, the loss.

        With `output_router_logits`, `aux_loss` is the load-balancing loss of the experts, and
        `loss` includes it and the routers' z-loss, each with its weight from the config.
        """
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        hidden_states = outputs.last_hidden_state
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(hidden_states[:, kept])

        loss = None
        if labels is not None:
            loss = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs
            )
        aux_loss = None
        if outputs.router_logits:
            padding_mask = None
            if attention_mask is not None:
                padding_mask = attention_mask[:, -hidden_states.shape[1] :] != 0
            aux_loss, z_loss = router_losses(self.config, outputs.router_logits, padding_mask)
            if loss is not None and labels is not None:
                router_loss = self.config.router_aux_loss_coef * aux_loss
                router_loss = router_loss + self.config.router_z_loss_coef * z_loss
                loss = loss + router_loss.to(logits.device) * _share_of_batch(labels, **kwargs)

        return MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            router_logits=outputs.router_logits,
        )

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """Keep `generate` from expanding the mask for a static cache. The model does that."""
        return attention_mask


def _share_of_batch(
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
    **kwargs: Any,
) -> float:
    """Return this call's share of the labels, when the Trainer sums the losses of several calls."""
    if num_items_in_batch is None:
        return 1.0
    targets = labels[..., 1:] if shift_labels is None else shift_labels
    return int((targets != ignore_index).sum()) / max(int(num_items_in_batch), 1)


# The two generic heads would find the base model through `AutoModel`, which asks the user again
# whether to trust this code. So only their `forward` is used.
class OlmoCoreForSequenceClassification(GenericForSequenceClassification, OlmoCorePreTrainedModel):
    """The model with a head that scores each row by its last token, as a reward model does."""

    base_model_class = OlmoCoreModel

    def __init__(self, config: OlmoCoreConfig) -> None:
        OlmoCorePreTrainedModel.__init__(self, config)
        self.num_labels = cast(int, config.num_labels)
        self.model = self.base_model_class(config)
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)
        self.post_init()


class OlmoCoreForTokenClassification(GenericForTokenClassification, OlmoCorePreTrainedModel):
    """The model with a head that scores each token."""

    base_model_class = OlmoCoreModel

    def __init__(self, config: OlmoCoreConfig) -> None:
        OlmoCorePreTrainedModel.__init__(self, config)
        self.num_labels = cast(int, config.num_labels)
        self.model = self.base_model_class(config)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.score = nn.Linear(config.hidden_size, self.num_labels)
        self.post_init()


register_expert_conversions(OlmoCoreModel.__name__)

__all__ = [
    "OlmoCoreForCausalLM",
    "OlmoCoreForSequenceClassification",
    "OlmoCoreForTokenClassification",
    "OlmoCoreModel",
    "OlmoCorePreTrainedModel",
]
