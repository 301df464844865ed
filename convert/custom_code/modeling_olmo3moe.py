"""OLMo 3.5: the general model, with the config keys and tensor names of OLMo-core's `olmo3moe`.

Written by olmo-hybrid (Apache-2.0). It needs torch, and transformers 5.24 or later.
"""

from .configuration_olmo3moe import Olmo3MoeConfig
from .modeling_olmo_core import (
    OlmoCoreForCausalLM,
    OlmoCoreForSequenceClassification,
    OlmoCoreForTokenClassification,
    OlmoCoreModel,
    OlmoCorePreTrainedModel,
)
from .modeling_olmo_core_mlp import register_expert_conversions


class Olmo3MoePreTrainedModel(OlmoCorePreTrainedModel):
    config: Olmo3MoeConfig  # type: ignore[assignment]


class Olmo3MoeBaseModel(Olmo3MoePreTrainedModel, OlmoCoreModel):
    """The model without a head. OLMo-core's `Olmo3MoeModel` keeps its experts separate, and
    transformers chooses by class name whether to stack them, so this class needs another name."""


class Olmo3MoeForCausalLM(Olmo3MoePreTrainedModel, OlmoCoreForCausalLM):
    base_model_class = Olmo3MoeBaseModel


class Olmo3MoeForSequenceClassification(Olmo3MoePreTrainedModel, OlmoCoreForSequenceClassification):
    base_model_class = Olmo3MoeBaseModel


class Olmo3MoeForTokenClassification(Olmo3MoePreTrainedModel, OlmoCoreForTokenClassification):
    base_model_class = Olmo3MoeBaseModel


register_expert_conversions(Olmo3MoeBaseModel.__name__)

__all__ = [
    "Olmo3MoeBaseModel",
    "Olmo3MoeForCausalLM",
    "Olmo3MoeForSequenceClassification",
    "Olmo3MoeForTokenClassification",
    "Olmo3MoePreTrainedModel",
]
