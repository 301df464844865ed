"""Olmo 3: OLMo 2 with sliding windows, and a RoPE for each type of layer."""

from collections.abc import Iterator
from typing import ClassVar

from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, SLIDING, Config
from olmo_hybrid.convert.families.modules import MLP, POST_NORMS, attention
from olmo_hybrid.convert.families.olmo2 import Olmo2
from olmo_hybrid.convert.parts import Attention, Mlp
from olmo_hybrid.convert.settings import values as v


class Olmo3(Family):
    model_type = "olmo3"
    class_name = "Olmo3ForCausalLM"
    defaults: ClassVar[Config] = Olmo2.defaults | {"rope_theta": 500_000.0, "sliding_window": 4096}
    modules: ClassVar = {Attention.kind: attention(windows=True), Mlp.kind: MLP}
    norms: ClassVar = {"post": POST_NORMS}

    def write(self, arch: Architecture) -> Config:
        windows = {"layer_types": keys.layer_types(arch), "sliding_window": keys.first_window(arch)}
        own = keys.write_rope_by_type(arch) | keys.write_mlp(arch.parts(Mlp)[0]) | windows
        return super().write(arch) | own

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        types = config.layer_types(keys.full_every(4, count, SLIDING), SLIDING, FULL)
        rope, mlp = keys.rope_by_type(self.defaults["rope_theta"]), keys.read_mlp(config)
        mixers = {t: keys.read_attention(config, "over all heads", t, rope) for t in set(types)}
        return [keys.make_layer(config, mixers[kind], mlp, "post") for kind in types]

    def limits(self, arch: Architecture) -> Iterator[str]:
        if keys.first_window(arch) is None:
            yield "no layer has a sliding window, which makes it an olmo2"

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """Releases before 5.13 had one theta for all layers, and saved it flat or at the top."""
        stored, notes = super().as_meant(stored, rope_theta)
        config = self.view(stored)
        if config.get("rope_parameters", v.OBJECT, {}).keys() & {FULL, SLIDING}:
            return stored, notes
        flat = config.flat_rope_parameters()
        full = {"rope_type": flat.get("type", "default")} | flat
        sliding = {"rope_type": "default", "rope_theta": full["rope_theta"]}
        nested = {FULL: full, SLIDING: sliding}
        meant = stored | {"rope_parameters": nested, "rope_scaling": None}
        if full["rope_theta"] != self.defaults["rope_theta"] or (
            full["rope_type"] != "default" and not stored.get("rope_scaling")
        ):
            notes.append(
                "The config has the older, single set of RoPE settings. It is read as Olmo 3 "
                "means it: that theta in every layer, and scaling in the full-attention ones. "
                "transformers 5.24 loses part of it, so parity with the original folder fails."
            )
        return meant, notes
