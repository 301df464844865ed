"""What `--custom-code` wrote up to release 0.2.0. It is kept only to read those exports."""

from dataclasses import replace

from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.custom_code import Bundle
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.modules import (
    DELTA_NET,
    MLP,
    POST_NORMS,
    PRE_NORMS,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.olmo_hybrid import OlmoHybrid
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, DeltaNet, Mlp
from olmo_hybrid.convert.settings import values

_NO_WINDOW = -1


@register
class OlmoHybridCustom(OlmoHybrid):
    model_type = "olmo_hybrid_custom"
    class_name = "OlmoHybridCustomForCausalLM"
    weights = WeightTable(
        modules={
            Attention.kind: replace(attention(windows=True), window_method="_narrow"),
            DeltaNet.kind: DELTA_NET,
            Mlp.kind: MLP,
        },
        norms={"pre": PRE_NORMS, "post": POST_NORMS},
    )
    bundle = Bundle.single_file(model_type, "OlmoHybridCustom")

    def write(self, arch: Architecture) -> Config:
        norm_orders = []
        windows = []
        for layer in arch.layers:
            norm_orders.append("post" if layer.norm_orders == ["post"] else "pre")
            attentions = layer.parts(Attention)
            window = attentions[0].sliding_window if attentions else None
            windows.append(window or _NO_WINDOW)
        return {
            **super().write(arch),
            "layer_norm_order": norm_orders,
            "layer_windows": windows,
            "linear_norm_eps": float(arch.parts(DeltaNet)[0].norm_eps),
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        norm_orders = config.per_layer("layer_norm_order", values.one_of("pre", "post"))
        windows = config.per_layer("layer_windows", values.WINDOW)
        linear_norm_eps = config.get("linear_norm_eps", values.EPSILON)
        stock = super().read(stored)
        layers = []
        for layer, norm_order, window in zip(stock.layers, norm_orders, windows, strict=True):
            parts = []
            for sublayer in layer.sublayers:
                part = sublayer.part
                if isinstance(part, DeltaNet):
                    part = replace(part, norm_eps=linear_norm_eps)
                elif isinstance(part, Attention) and window != _NO_WINDOW:
                    part = replace(part, sliding_window=window)
                parts.append(part)
            layers.append(keys.make_layer(config, norm_order, *parts))
        return replace(stock, layers=tuple(layers))
