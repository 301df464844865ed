"""OLMo Hybrid with either norm order, windows and any GDN epsilon, through bundled code."""

from dataclasses import replace
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.custom_code import Bundle
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, LINEAR, Config
from olmo_hybrid.convert.families.modules import attention
from olmo_hybrid.convert.families.olmo_hybrid import OlmoHybrid
from olmo_hybrid.convert.parts import Attention, DeltaNet
from olmo_hybrid.convert.settings import values as v


class OlmoHybridCustom(OlmoHybrid):
    model_type = "olmo_hybrid_custom"
    class_name = "OlmoHybridCustomForCausalLM"
    modules: ClassVar = OlmoHybrid.modules | {
        Attention.kind: replace(attention(windows=True), narrowing="_narrow")
    }
    bundle = Bundle(
        "modeling_olmo_hybrid_custom",
        "OlmoHybridCustom",
        released=("d7820080f1e598d12b57a53f5dc1fecb5f0e397e62d8eb8436022ad305f4cead",),
    )

    def write(self, arch: Architecture) -> Config:
        windows = iter(part.window for part in arch.parts(Attention))
        return super().write(arch) | {
            "layer_norm_order": [
                "post" if layer.order == "post" else "pre" for layer in arch.layers
            ],
            "layer_windows": [
                (kind != LINEAR and next(windows)) or -1 for kind in keys.layer_types(arch)
            ],
            "linear_norm_eps": float(arch.parts(DeltaNet)[0].eps),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        orders = config.per_layer("layer_norm_order", v.one_of("pre", "post"), count)
        windows = config.per_layer("layer_windows", v.WINDOW, count)
        stock, layers = super().read_layers(config, count), []
        for layer, order, window in zip(stock, orders, windows, strict=True):
            changes = {
                LINEAR: {"eps": config.get("linear_norm_eps", v.EPSILON)},
                FULL: {"window": None if window == -1 else window},
            }
            mixer = replace(layer.mixer, **changes[layer.mixer.layer_type])  # type: ignore[type-var]
            layers.append(keys.make_layer(config, mixer, layer.mlp, order))
        return layers

    def is_offered(self, arch: Architecture) -> bool:
        return False

    def norm_names(self, layer: LayerSpec) -> tuple[str, ...]:
        return Family.norm_names(self, layer)
