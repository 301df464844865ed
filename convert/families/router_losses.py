"""How a router is trained, in a Hugging Face config: its auxiliary losses and its expert pools.

A family's `recipe` has the loss weights that OLMo-core trains such a model with.
The recipe also says whether that family's keys weight the mean over the layers, or each layer.
"""

from statistics import fmean
from typing import Any

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.parts.experts import Experts, RouterLosses
from olmo_hybrid.convert.parts.fused_experts import Emo, FusedExperts
from olmo_hybrid.convert.settings.values import INDEX, LOSS_WEIGHT

LOAD_BALANCING_KEY = "router_aux_loss_coef"
Z_LOSS_KEY = "router_z_loss_coef"

# From TransformerConfig.olmoe_1B_7B, nn/moe/v2/qwen.py and the OLMo 3.5 training scripts.
OLMOE_RECIPE = RouterLosses(load_balancing=0.01, z_loss=0.001)
QWEN_RECIPE = RouterLosses(load_balancing=0.001, z_loss=0.0)
OLMO_3_5_RECIPE = RouterLosses(load_balancing=0.01, z_loss=0.0, divided_by_num_layers=False)


def write_router_losses(arch: Architecture, recipe: RouterLosses) -> dict[str, float]:
    """Return the config keys. Layers with different weights are given their mean."""
    load_balancing = []
    z_loss = []
    for experts in arch.parts(Experts):
        scale = 1.0
        if experts.losses.divided_by_num_layers:
            scale /= len(arch.layers)
        if recipe.divided_by_num_layers:
            scale *= len(arch.layers)
        load_balancing.append(experts.losses.load_balancing * scale)
        z_loss.append(experts.losses.z_loss * scale)
    # Rounding keeps 0.01 from turning into 0.010000000000000002.
    return {
        LOAD_BALANCING_KEY: float(f"{fmean(load_balancing):.12g}"),
        Z_LOSS_KEY: float(f"{fmean(z_loss):.12g}"),
    }


def read_router_losses(config: HfConfig, recipe: RouterLosses) -> RouterLosses:
    """Return the config's weights, with the recipe's in place of any that it lacks."""
    return recipe._replace(
        load_balancing=config.get(LOAD_BALANCING_KEY, LOSS_WEIGHT, recipe.load_balancing),
        z_loss=config.get(Z_LOSS_KEY, LOSS_WEIGHT, recipe.z_loss),
    )


def notes_on_missing_weights(config: dict[str, Any], recipe: RouterLosses) -> list[str]:
    """Return a note for each weight that `read_router_losses` takes from the recipe."""
    notes = []
    for key, loss, weight in (
        (LOAD_BALANCING_KEY, "load-balancing loss", recipe.load_balancing),
        (Z_LOSS_KEY, "z-loss", recipe.z_loss),
    ):
        if config.get(key) is None:
            notes.append(
                f"The model's config has no {key}, so the experts' {loss} has the weight of "
                f"OLMo-core's recipe, {weight:g}."
            )
    return notes


def write_emo(experts: Experts) -> dict[str, int | None]:
    """Return the keys of the expert pools. They are null if training used none."""
    emo = experts.emo if isinstance(experts, FusedExperts) else None
    return {f"emo_{name}": getattr(emo, name) if emo else None for name in Emo._fields}


def read_emo(config: HfConfig, num_experts: int) -> Emo | None:
    """Return the expert pools, if the config has them."""
    emo = {name: config.get(f"emo_{name}", INDEX, None) for name in Emo._fields}
    # transformers routes over all the experts, whatever the evaluation pool says.
    emo["eval_document_expert_pool"] = num_experts
    return None if None in emo.values() else Emo(**emo)
