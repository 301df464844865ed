"""`diff`: what changed between two models of one architecture."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.described import Described, describe, paired
from olmo_hybrid.convert.hf.config_keys import INERT, neutral_values
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.convert.metadata.provenance import ID_KEYS
from olmo_hybrid.convert.options import DiffOptions
from olmo_hybrid.convert.weights.changes import Change, measure_changes

DIFF_VERSION = 1
_BOOKKEEPING = {"_name_or_path", "transformers_version", "_commit_hash", "_from_model_config"}
# Reading the architecture takes these in, in each of their spellings.
_COMPARED_BY_MEANING = (
    "hidden_act",
    "linear_allow_neg_eigval",
    "linear_conv_kernel_dim",
    "linear_norm_eps",
    "max_position_embeddings",
    "num_local_experts",
    "rope_parameters",
    "rope_scaling",
)


@dataclass(frozen=True)
class Changed:
    """A tensor, or all those of a layer."""

    name: str
    layer: int | None
    relative: float
    """The norm of the change over that of A's values."""
    max_abs: float


@dataclass(frozen=True)
class Diff:
    a: str
    b: str
    config: list[str]
    tokenizer: list[str]
    unpaired: list[str]
    """Tensors that only one of the two has."""
    tensors: list[Changed]
    layers: list[Changed]
    notes: list[str]
    files: list[str]
    """Differences in the other files that a runtime would load, such as code or an adapter."""

    @property
    def same(self) -> bool:
        changed = any(tensor.max_abs for tensor in self.tensors)
        return not (changed or self.config or self.tokenizer or self.unpaired or self.files)

    def to_dict(self) -> dict[str, Any]:
        return {"version": DIFF_VERSION, "same": self.same} | asdict(self)


@keyword_options(DiffOptions)
def diff(a: Location, b: Location, options: DiffOptions) -> Diff:
    """Compare two models, each native or Hugging Face. `config` serves the native ones."""
    config, progress = options.config, options.progress
    first, second = describe(a, config), describe(b, config)
    pairs, unpaired = paired(first, second)
    changes = measure_changes(pairs, progress)
    for model in (first, second):
        model.check_unchanged()

    groups: dict[str, Change] = defaultdict(Change)
    for name, change in changes.items():
        groups[name if layer_of(name) is None else f"layers.{layer_of(name)}"].include(change)
    tokenizer, notes = [], list(dict.fromkeys(first.notes + second.notes))
    if first.tokenizer and second.tokenizer:
        tokenizer = first.tokenizer.differences(second.tokenizer)
    elif first.tokenizer or second.tokenizer:
        notes.append(f"Only {'A' if first.tokenizer else 'B'} has a tokenizer at hand.")
    if any(c.max_abs for c in changes.values()) and all(c.is_rounding for c in changes.values()):
        notes.append("The weights differ only by rounding to the narrower dtype.")
    tensors, layers = (
        [Changed(name, layer_of(name), c.relative, c.max_abs) for name, c in found.items()]
        for found in (changes, groups)
    )
    files = list(_file_differences(first, second))
    settings = list(dict.fromkeys(_config_differences(first, second)))
    return Diff(
        first.name, second.name, settings, tokenizer, unpaired, tensors, layers, notes, files
    )


def _file_differences(a: Described, b: Described) -> Iterator[str]:
    for file in sorted(a.files.keys() & b.files.keys()):
        if a.files[file] != b.files[file]:
            yield f"{file} differs"
    for side, own, other in (("A", a, b), ("B", b, a)):
        for file in sorted(own.files.keys() - other.files.keys()):
            # A native checkpoint has no code, and the bundled model is its translation.
            if other.config is not None or file not in own.known_code:
                yield f"{file} is only in {side}"


def _config_differences(a: Described, b: Described) -> Iterator[str]:
    """By what each config means, so that another spelling of one setting is no difference."""
    yield from summarize_mismatches(architecture_mismatches(a.arch, b.arch, "B"))
    for side, own, other in (("A", a, b), ("B", b, a)):
        yield from (f"in {side} only: {text}" for text in own.extras if text not in other.extras)
        for key, value in _keys_with_effect(own, other).items():
            yield f"in {side} only: {shorten(key)} is {shorten(json.dumps(value), 120)}"
    ours, theirs = (
        {
            "vocab_size": model.arch.vocab_size,
            "tie_word_embeddings": model.arch.tie_word_embeddings,
            "max_position_embeddings": model.length,
        }
        for model in (a, b)
    )
    if a.config and b.config:
        shared = a.config.keys() & b.config.keys()
        # For these keys, transformers writes out what a null stands for.
        shared -= {k for k in _COMPARED_BY_MEANING if None in (a.config.get(k), b.config.get(k))}
        yield from _unequal(
            *({key: model.config[key] for key in shared} for model in (a, b) if model.config)
        )
    yield from _unequal(ours, theirs)
    # A native model's ids depend on its tokenizer.
    if all(model.config or model.tokenizer for model in (a, b)) or not (a.tokenizer or b.tokenizer):
        yield from (f"generation: {text}" for text in _unequal(a.generation, b.generation))


def _keys_with_effect(own: Described, other: Described) -> dict[str, Any]:
    """The keys that only `own` has in its config, unless they are known to change nothing."""
    if own.config is None:
        return {}
    family = own.family
    written = family.write(own.arch)
    neutral = neutral_values(own.config, written, family)
    for key, default in family.defaults.items():
        neutral[key] = (*neutral.get(key, ()), default)
    neutral["rope_theta"] = ((written | (written["rope_parameters"] or {})).get("rope_theta"),)
    # Without a dtype in the config, runtimes take that of the weights.
    neutral["dtype"] = neutral["torch_dtype"] = tuple({t.dtype.name for t in own.tensors.values()})

    ignored = {*_BOOKKEEPING, *_COMPARED_BY_MEANING, *family.free_keys, *(other.config or {})}
    ignored.update(set(" ".join(INERT.values()).split()) - neutral.keys())
    if other.config is None or (own.generation and other.generation):
        # The generation config's ids, which are compared, take the place of these.
        ignored.update(ID_KEYS)
    if own.known_code:
        ignored.add("auto_map")
    return {
        key: value
        for key, value in own.config.items()
        if key not in ignored and value is not None and value not in neutral.get(key, ())
    }


def _unequal(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
    for key in sorted((ours.keys() | theirs.keys()) - _BOOKKEEPING):
        if ours.get(key) != theirs.get(key):
            one, other = (shorten(json.dumps(side.get(key)), 120) for side in (ours, theirs))
            yield f"{key} is {one}, but B has {other}"
