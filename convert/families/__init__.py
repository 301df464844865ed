"""The Hugging Face families, one in each file."""

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.flex_olmo import FlexOlmo
from olmo_hybrid.convert.families.gemma3 import Gemma3
from olmo_hybrid.convert.families.llama import Llama
from olmo_hybrid.convert.families.olmo2 import Olmo2
from olmo_hybrid.convert.families.olmo3 import Olmo3
from olmo_hybrid.convert.families.olmo3moe import Olmo3Moe
from olmo_hybrid.convert.families.olmo_hybrid import OlmoHybrid
from olmo_hybrid.convert.families.olmo_hybrid_custom import OlmoHybridCustom
from olmo_hybrid.convert.families.olmoe import Olmoe
from olmo_hybrid.convert.families.qwen3 import Qwen3
from olmo_hybrid.convert.families.qwen3_5 import Qwen35
from olmo_hybrid.convert.families.qwen3_moe import Qwen3Moe

CUSTOM = OlmoHybridCustom()
# In no special order: no two stock families can express the same model.
FAMILIES: tuple[Family, ...] = (
    FlexOlmo(),
    Gemma3(),
    Llama(),
    Olmo2(),
    Olmo3(),
    Olmo3Moe(),
    OlmoHybrid(),
    Olmoe(),
    Qwen3(),
    Qwen35(),
    Qwen3Moe(),
    CUSTOM,
)


def is_known_type(model_type: object) -> bool:
    return any(model_type in (f.model_type, f.wrapper_type or f.model_type) for f in FAMILIES)


def family_named(model_type: object) -> Family:
    for family in FAMILIES:
        if model_type and model_type in (family.model_type, family.wrapper_type):
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise Refusal(
        "unsupported_model",
        f"The model_type '{shorten(model_type)}' is not supported.",
        f"Use a model of type {known}.",
    )
