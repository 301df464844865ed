"""Read an OLMo-core model config as an architecture."""

import math
from typing import Any

from olmo_hybrid.checkpoint.errors import brief
from olmo_hybrid.checkpoint.model_config import CLASS, CLASSES, KINDS, bad_field

from . import rope
from .architecture import Architecture, Attention, DeltaNet, Experts, Layer, Mlp, Objection
from .native_fields import FIELDS, Only, Read
from .values import HEAD_DIM

Section = dict[str, Any]

MAX_EXPERTS_IN_ALL = 65_536


def read_native(model: Section) -> tuple[Architecture, list[Objection]]:
    """The architecture, and the settings that no Hugging Face model has a place for."""
    objections: list[Objection] = []
    reader = _Reader(objections, None)
    fields = reader.fields(model, "model")
    head = reader.fields(fields["lm_head"], "lm_head")
    layers = tuple(
        _Reader(objections, index).layer(block, index, fields["d_model"], fields["n_layers"])
        for index, block in enumerate(fields["blocks"])
    )
    eps = reader.fields(head["layer_norm"], "lm_head.layer_norm")["eps"]
    arch = Architecture(
        fields["d_model"], fields["vocab_size"], layers, eps, fields["tie_word_embeddings"]
    )
    experts = sum(part.count for part in arch.parts(Experts))
    if experts > MAX_EXPERTS_IN_ALL:
        raise bad_field("num_experts over all layers", experts, f"at most {MAX_EXPERTS_IN_ALL:,}")
    return arch, objections


class _Reader:
    def __init__(self, objections: list[Objection], layer: int | None) -> None:
        self._objections, self._layer = objections, layer

    def fields(self, section: Section, path: str) -> Section:
        """Check a section against its table, and fill in the defaults."""
        table, fields = FIELDS[KINDS[section[CLASS]]], {CLASS: section[CLASS]}
        for name in sorted(section.keys() - table.keys() - {CLASS}):
            self._object(
                f"{path}.{brief(name)} is not a field of OLMo-core 3.0, so its effect is unknown"
            )
        for name, spec in table.items():
            if spec is None:
                continue
            value = fields[name] = section.get(name, spec.default)
            if isinstance(spec, Only) and value not in spec.allowed:
                shown = "set" if isinstance(value, dict) else brief(value, 60)
                shown += "" if name in section else " by default"
                self._object(f"{path}.{name} is {shown}, which transformers cannot express")
            elif isinstance(spec, Read) and value is not None and not spec.kind.accepts(value):
                raise bad_field(f"{path}.{name}", section.get(name), spec.kind.wanted)
        return fields

    def layer(self, section: Section, index: int, width: int, count: int) -> Layer:
        block = self.fields(section, "block")
        fields = self.fields(block["sequence_mixer"], "sequence_mixer")
        if fields[CLASS] == CLASSES["GatedDeltaNet"]:
            mixer: Attention | DeltaNet = _delta_net(fields, width)
        else:
            mixer = self._attention(fields, width, index, count)
        name = str(block["name"])
        eps = self.fields(block["layer_norm"], "block.layer_norm")["eps"]
        return Layer(mixer, self._mlp(block, name), name.endswith("reordered_norm"), eps)

    def _object(self, text: str) -> None:
        self._objections.append(Objection(text, self._layer))

    def _nested(self, fields: Section, name: str, parent: str = "sequence_mixer") -> Section | None:
        return fields[name] and self.fields(fields[name], f"{parent}.{name}")

    def _attention(self, fields: Section, width: int, index: int, count: int) -> Attention:
        heads = fields["n_heads"]
        kv_heads, head_dim = fields["n_kv_heads"] or heads, _head_dim(fields, width)
        if heads % kv_heads:
            raise bad_field("sequence_mixer.n_kv_heads", kv_heads, f"a divisor of {heads}")
        norm = self._nested(fields, "qk_norm")
        window = _window(self._nested(fields, "sliding_window"), index, count)
        rotary, rotation = self._nested(fields, "rope"), None
        if rotary and (window or not rotary["no_global_rope"]):
            dim = int(head_dim * rotary["partial_rotary_factor"])
            if dim % 2 or not dim:
                raise bad_field("the number of channels that RoPE turns", dim, "even")
            scaling = self._nested(rotary, "scaling", "sequence_mixer.rope")
            if scaling and rotary["name"] == "complex":
                raise bad_field("sequence_mixer.rope.scaling", "set", "absent for complex RoPE")
            rotation = rope.from_native(rotary, scaling, dim)
        per_head = "per head" if fields["use_head_qk_norm"] else "over all heads"
        return Attention(
            heads,
            kv_heads,
            head_dim,
            bias=fields["bias"],
            qk_norm=per_head if norm else "off",
            qk_eps=norm["eps"] if norm else 0.0,
            gated=bool(self._nested(fields, "gate")),
            window=window,
            rope=rotation,
            packed=fields["name"] in ("fused", "fused_v2"),
        )

    def _mlp(self, block: Section, block_name: str) -> Mlp | Experts:
        key = "feed_forward_moe" if block_name.startswith("moe") else "feed_forward"
        fields = self._nested(block, key, "block")
        if fields is None:
            raise bad_field(f"block.{key}", None, f"present in a '{brief(block_name)}' block")
        if key == "feed_forward":
            return Mlp(fields["hidden_size"], fields["bias"], fields["activation"])
        router = self.fields(
            fields["router"] or {CLASS: CLASSES["MoERouter"]}, f"block.{key}.router"
        )
        if router["top_k"] > fields["num_experts"]:
            raise bad_field(f"block.{key}.router.top_k", router["top_k"], "at most num_experts")
        return Experts(
            fields["hidden_size"],
            fields["num_experts"],
            router["top_k"],
            router["normalize_expert_weights"],
            has_capacity=fields["name"] == "default",
        )


def _head_dim(fields: Section, width: int) -> int:
    head_dim = fields["head_dim"] or width // fields["n_heads"]
    if not HEAD_DIM.accepts(head_dim):
        raise bad_field("d_model / n_heads", head_dim, HEAD_DIM.wanted)
    return int(head_dim)


def _delta_net(fields: Section, width: int) -> DeltaNet:
    heads, key_dim = fields["n_heads"], _head_dim(fields, width)
    value_heads, value_dim = fields["n_v_heads"] or heads, int(key_dim * fields["expand_v"])
    if value_heads % heads:
        raise bad_field("sequence_mixer.n_v_heads", value_heads, f"a multiple of {heads}")
    if not math.isclose(value_dim, key_dim * fields["expand_v"], rel_tol=1e-5):
        raise bad_field("sequence_mixer.expand_v", fields["expand_v"], f"a multiple of 1/{key_dim}")
    return DeltaNet(
        heads,
        value_heads,
        key_dim,
        value_dim,
        fields["conv_size"],
        fields["allow_neg_eigval"],
        fields["norm_eps"],
    )


def _window(fields: Section | None, index: int, count: int) -> int | None:
    if fields is None:
        return None
    first, last = (fields[f"force_full_attention_on_{end}_layer"] for end in ("first", "last"))
    if (first and index == 0) or (last and index == count - 1):
        return None
    # When the first layer is forced, the pattern starts at the second.
    size = fields["pattern"][(index - first) % len(fields["pattern"])]
    return None if size == -1 else int(size)
