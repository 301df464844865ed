"""Write and read one `module` object of an `olmo_core` config.

Every declared setting of a part is stored under its own name. Only a few have another form, and
the functions at the end of this file translate those.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal, shorten
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.rope_keys import parse_rope
from olmo_hybrid.convert.parts import PARTS, Attention, Experts, Mlp, Part
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS, PER_HEAD
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.setting import declared_settings

_RMS = "rms"
_OTHER_KIND_NAMES = {Mlp.kind: "mlp", Experts.kind: "moe"}
_TRANSLATED = ("qk_norm", "qk_norm_eps", "rope", "latent_norm_eps")


def write_module(part: Part) -> Config:
    """Return the `module` object that describes a part."""
    module = {"kind": _kind_name(type(part)), **_part_keys(type(part)).write(part)}
    if isinstance(part, Attention):
        module |= _write_attention(part)
    if isinstance(part, Experts):
        module["latent_norm"] = write_norm(part.latent_norm_eps)
    return module


def read_module(stored: Config, path: str, model: HfConfig) -> Part:
    """Return the part that a `module` object describes.

    Args:
        stored: The object.
        path: What messages put before its keys.
        model: The whole config.
    """
    # Of two classes of one kind, the first is the plain one.
    classes = {_kind_name(part_class): part_class for part_class in reversed(PARTS)}
    module = HfConfig(stored, {}, path)
    part_class = classes[module.get("kind", values.one_of(*classes))]
    part_keys = _part_keys(part_class)
    computed = {}
    for name, declared in declared_settings(part_class).items():
        if name not in part_keys.renamed or stored.get(name) is not None:
            continue
        # The class attribute is the dataclass's default, which the model assumes too.
        default = getattr(part_class, name, None)
        if declared.has_default and (name not in stored or default is None):
            computed[name] = default
        else:
            module.get(name, declared.value_type)

    part = part_keys.read(module, **computed)
    if isinstance(part, Attention):
        part = _read_attention(part, module, model)
    if isinstance(part, Experts):
        part = replace(part, latent_norm_eps=read_norm(module, "latent_norm"))
    refuse_other_keys(module, write_module(part))
    return part


def write_norm(eps: float | None) -> Config | None:
    """Return the object that describes a norm, or None for no norm."""
    return None if eps is None else {"kind": _RMS, "eps": float(eps)}


def read_norm(parent: HfConfig, key: str, *other_keys: str) -> float | None:
    """Return the epsilon of the norm under `key`, or None if there is no norm."""
    stored = parent.get(key, values.OBJECT, None)
    if stored is None:
        return None
    norm = HfConfig(stored, {"kind": _RMS}, f"{parent.path}{key}.")
    norm.get("kind", values.one_of(_RMS))
    refuse_other_keys(norm, ["kind", "eps", *other_keys])
    return norm.get("eps", values.EPSILON)


def refuse_other_keys(config: HfConfig, known_keys: Iterable[str]) -> None:
    """Refuse a setting that the converter does not know, since the model might act on it."""
    unknown = sorted(config.stored.keys() - set(known_keys))
    if unknown:
        raise Refusal(
            "unsupported_model",
            f"In config.json, {config.path}{shorten(unknown[0])} is not a known setting.",
            SEE_SUPPORTED_MODELS,
        )


def _kind_name(part_class: type[Part]) -> str:
    return _OTHER_KIND_NAMES.get(part_class.kind, part_class.kind)


@cache
def _part_keys(part_class: type[Part]) -> PartKeys[Any]:
    """Return keys that are the settings' own names. Settings for training alone are left out."""
    settings = declared_settings(part_class)
    names = [name for name in settings if settings[name].compared and name not in _TRANSLATED]
    return PartKeys(part_class, renamed={name: name for name in names})


def _write_attention(attention: Attention) -> Config:
    return {
        "qk_norm": write_norm(attention.qk_norm_eps if attention.qk_norm else None),
        "qk_norm_per_head": attention.qk_norm == PER_HEAD,
        "rope_parameters": attention.rope.parameters if attention.rope else None,
    }


def _read_attention(attention: Attention, module: HfConfig, model: HfConfig) -> Attention:
    qk_norm_eps = read_norm(module, "qk_norm")
    if qk_norm_eps is not None:
        is_per_head = module.get("qk_norm_per_head", values.FLAG, False)
        qk_norm = PER_HEAD if is_per_head else OVER_ALL_HEADS
        attention = replace(attention, qk_norm=qk_norm, qk_norm_eps=qk_norm_eps)
    parameters = module.get("rope_parameters", values.OBJECT, None)
    if parameters is not None:
        # The context length is the only top-level key that RoPE depends on.
        length = model.get("max_position_embeddings", values.LENGTH)
        context = HfConfig({"max_position_embeddings": length}, {})
        is_partial = "partial_rotary_factor" in parameters
        rope = parse_rope(context, parameters, attention.head_dim, partial=is_partial)
        attention = replace(attention, rope=rope)
    return attention
