"""Our general model, whose config describes every layer. It is for models that no other fits."""

from dataclasses import fields, replace
from typing import Any, ClassVar

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal
from olmo_hybrid.convert.architecture import Architecture, LayerSpec, Sublayer
from olmo_hybrid.convert.architecture.writer import name_blocks
from olmo_hybrid.convert.custom_code import Bundle
from olmo_hybrid.convert.families import keys, olmo_core_modules
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config, HfConfig
from olmo_hybrid.convert.families.modules import POST_NORMS, PRE_NORMS, WeightTable
from olmo_hybrid.convert.families.olmo_core_settings import (
    read_module,
    read_norm,
    refuse_other_keys,
    write_module,
    write_norm,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.families.router_losses import (
    OLMO_3_5_RECIPE,
    read_emo,
    read_router_losses,
    write_emo,
    write_router_losses,
)
from olmo_hybrid.convert.parts import (
    Attention,
    DeltaNet,
    Experts,
    FusedExperts,
    FusedMlp,
    Kda,
    Mlp,
    Part,
)
from olmo_hybrid.convert.settings import values

_MODULES = {
    Attention.kind: olmo_core_modules.ATTENTION,
    DeltaNet.kind: olmo_core_modules.DELTA_NET,
    Kda.kind: olmo_core_modules.KDA,
    Mlp.kind: olmo_core_modules.MLP,
    Experts.kind: olmo_core_modules.EXPERTS,
}
_NORM_KEYS = {"pre": ("pre_norm",), "post": ("post_norm",), "peri": ("pre_norm", "post_norm")}
_FUSED_FORMS: dict[type[Part], Any] = {Mlp: FusedMlp, Experts: FusedExperts}
_FUSED_BLOCKS = "fused_blocks"
"""The key that lists the blocks that `import` stores as OLMo-core's fused (MoE v2) blocks."""


@register
class OlmoCore(Family):
    model_type = "olmo_core"
    class_name = "OlmoCoreForCausalLM"
    defaults: ClassVar[Config] = {"max_position_embeddings": 2048, "sliding_window": None}
    weights = WeightTable(
        modules=_MODULES,
        norms={"pre": PRE_NORMS, "post": POST_NORMS, "peri": olmo_core_modules.PERI_NORMS},
        optional_kinds=tuple(_MODULES),
        embed_norm=olmo_core_modules.EMBED_NORM,
    )
    loss_recipe = OLMO_3_5_RECIPE
    bundle = Bundle.of(model_type, "OlmoCore", "OlmoCoreModel")
    free_keys = ("blocks", "block_pattern", _FUSED_BLOCKS, "embed_norm", "final_norm")

    def write(self, arch: Architecture) -> Config:
        named_blocks = []
        for layer in arch.layers:
            is_fused = bool(layer.parts(FusedMlp) or layer.parts(FusedExperts))
            sublayers = [self._write_sublayer(one, layer.norm_eps) for one in layer.sublayers]
            named_blocks.append((layer.block_name, (sublayers, is_fused)))
        blocks, pattern = name_blocks(named_blocks)
        config = {
            **keys.write_identity_and_sizes(self, arch),
            **_write_summary(arch),
            "embed_scale": float(arch.embed_scale),
            "embed_norm": write_norm(arch.embed_norm_eps),
            "final_norm": write_norm(arch.final_norm_eps),
            "blocks": {name: sublayers for name, (sublayers, _) in blocks.items()},
            "block_pattern": pattern,
            _FUSED_BLOCKS: [name for name, (_, is_fused) in blocks.items() if is_fused],
        }
        if arch.parts(Experts):
            config |= write_router_losses(arch, self.loss_recipe)
        if arch.parts(FusedExperts):
            experts = arch.parts(FusedExperts)[0]
            config |= write_emo(experts)
            config["global_load_balancing"] = experts.global_load_balancing
        return config

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        blocks = HfConfig(config.get("blocks", values.OBJECT), {}, "blocks.")
        pattern = config.get("block_pattern", values.list_of(values.one_of(*blocks.stored)))
        layers = {name: self._read_block(config, blocks, name) for name in dict.fromkeys(pattern)}
        config.get("final_norm", values.OBJECT)
        final_norm_eps = read_norm(config, "final_norm")
        assert final_norm_eps is not None
        every_layer = [layers[pattern[index % len(pattern)]] for index in range(config.num_layers)]
        return replace(
            keys.read_model(config, every_layer, final_norm_eps),
            embed_scale=config.get("embed_scale", values.POSITIVE, 1.0),
            embed_norm_eps=read_norm(config, "embed_norm"),
        )

    def _write_sublayer(self, sublayer: Sublayer, norm_eps: float) -> Config:
        part = sublayer.part
        entry = {
            "name": _MODULES[part.kind].path,
            "module": write_module(part),
            "pre_norm": None,
            "post_norm": None,
            "parallel": sublayer.parallel,
        }
        norm_names = self.weights.norms[sublayer.norm_order][part.role]
        for key, name in zip(_NORM_KEYS[sublayer.norm_order], norm_names, strict=True):
            entry[key] = {"name": name, **(write_norm(norm_eps) or {})}
        return entry

    def _read_block(self, config: HfConfig, blocks: HfConfig, name: str) -> LayerSpec:
        is_fused = name in config.get(_FUSED_BLOCKS, values.any_number_of(values.TEXT), [])
        sublayers = []
        epsilons = set()
        for index, stored in enumerate(blocks.get(name, values.list_of(values.OBJECT))):
            entry = HfConfig(stored, {}, f"blocks.{name}.{index}.")
            sublayer, norm_epsilons = self._read_sublayer(entry, config)
            part = _with_training_settings(sublayer.part, config, is_fused=is_fused)
            sublayers.append(replace(sublayer, part=part))
            epsilons.update(norm_epsilons)
        if len(epsilons) > 1:
            raise _unsupported(f"the norms of blocks.{name} have different epsilons")
        if [sublayer.part.role for sublayer in sublayers] != ["mixer", "mlp"]:
            raise _unsupported(f"blocks.{name} is not a mixer followed by an MLP")
        return LayerSpec(tuple(sublayers), epsilons.pop())

    def _read_sublayer(self, entry: HfConfig, config: HfConfig) -> tuple[Sublayer, list[float]]:
        """Return a sublayer and the epsilons of its norms. It must have the usual tensor names."""
        refuse_other_keys(entry, ["name", "module", "pre_norm", "post_norm", "parallel"])
        part = read_module(entry.get("module", values.OBJECT), f"{entry.path}module.", config)
        entry.get("name", values.one_of(_MODULES[part.kind].path))
        epsilons = {}
        for key in _NORM_KEYS["peri"]:
            eps = read_norm(entry, key, "name")
            if eps is not None:
                epsilons[key] = eps
        if not epsilons:
            raise _unsupported(f"{entry.path}pre_norm and post_norm are both null")

        (norm_order,) = [order for order in _NORM_KEYS if _NORM_KEYS[order] == tuple(epsilons)]
        for key, name in zip(epsilons, self.weights.norms[norm_order][part.role], strict=True):
            HfConfig(entry.stored[key], {}, f"{entry.path}{key}.").get("name", values.one_of(name))
        is_parallel = entry.get("parallel", values.FLAG, False)
        return Sublayer(part, norm_order, parallel=is_parallel), list(epsilons.values())


def _write_summary(arch: Architecture) -> Config:
    """Return the usual keys, for tools and caches that do not read `blocks`."""
    attentions = arch.parts(Attention)
    first = attentions[0] if attentions else None
    windows = [attention.sliding_window for attention in attentions if attention.sliding_window]
    return {
        "layer_types": keys.layer_types(arch),
        "num_attention_heads": first.num_heads if first else None,
        "num_key_value_heads": first.num_key_value_heads if first else None,
        "head_dim": first.head_dim if first else None,
        "sliding_window": max(windows, default=None),
    }


def _with_training_settings(part: Part, config: HfConfig, *, is_fused: bool) -> Part:
    """Add what matters only to OLMo-core: how it stores the part, and how it trains a router."""
    if is_fused and type(part) in _FUSED_FORMS:
        settings = {field.name: getattr(part, field.name) for field in fields(part)}  # type: ignore[arg-type]
        part = _FUSED_FORMS[type(part)](**settings)
    if isinstance(part, Experts):
        part = replace(part, losses=read_router_losses(config, OLMO_3_5_RECIPE))
    if isinstance(part, FusedExperts):
        part = replace(
            part,
            emo=read_emo(config, part.num_experts),
            global_load_balancing=config.get("global_load_balancing", values.FLAG, False),
        )
    return part


def _unsupported(reason: str) -> Refusal:
    return Refusal("unsupported_model", f"In config.json, {reason}.", SEE_SUPPORTED_MODELS)
