"""OLMo Hybrid with either norm order, windows and any GDN epsilon, through bundled code."""

from dataclasses import replace
from importlib.resources import files
from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Attention, DeltaNet, Layer
from ..family import Config
from ..hf_config import HfConfig
from ..rules import ATTENTION, MLP, POST_NORMS, PRE_NORMS, Rules
from .olmo_hybrid import DELTA_NET, OlmoHybrid

MODULE = "modeling_olmo_hybrid_custom"


class OlmoHybridCustom(OlmoHybrid):
    model_type = "olmo_hybrid_custom"
    class_name = "OlmoHybridCustomForCausalLM"
    auto_map: ClassVar[Config] = {
        "AutoConfig": f"{MODULE}.OlmoHybridCustomConfig",
        "AutoModel": f"{MODULE}.OlmoHybridCustomModel",
        "AutoModelForCausalLM": f"{MODULE}.{class_name}",
    }

    def rules(self, layer: Layer) -> Rules:
        mixer = DELTA_NET if isinstance(layer.mixer, DeltaNet) else ATTENTION
        return (*mixer, *MLP, *(POST_NORMS if layer.post_norm else PRE_NORMS))

    def notes(self, arch: Architecture) -> list[str]:
        return [
            "This export loads in transformers with trust_remote_code=True. "
            "vLLM and mlx-lm have no model of its type."
        ]

    def code_files(self) -> dict[str, bytes]:
        file = f"{MODULE}.py"
        return {file: (files("olmo_hybrid.convert.custom_code") / file).read_bytes()}

    def write(self, arch: Architecture) -> Config:
        return super().write(arch) | {
            "auto_map": self.auto_map,
            "layer_norm_order": ["post" if layer.post_norm else "pre" for layer in arch.layers],
            "layer_windows": [getattr(layer.mixer, "window", None) or -1 for layer in arch.layers],
            "linear_norm_eps": float(arch.parts(DeltaNet)[0].eps),
        }

    def read_layers(self, config: HfConfig, count: int) -> list[Layer]:
        orders = config.per_layer("layer_norm_order", v.one_of("pre", "post"), count)
        windows = config.per_layer("layer_windows", v.WINDOW, count)
        layers = []
        for layer, order, window in zip(
            super().read_layers(config, count), orders, windows, strict=True
        ):
            mixer = layer.mixer
            if isinstance(mixer, Attention) and window != -1:
                mixer = replace(mixer, window=window)
            layers.append(replace(layer, mixer=mixer, post_norm=order == "post"))
        return layers

    def read_delta_net(self, config: HfConfig) -> DeltaNet:
        return replace(super().read_delta_net(config), eps=config.get("linear_norm_eps", v.EPSILON))
