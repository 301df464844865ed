"""The `diff` command: what changed between two models of one architecture."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.architecture import architecture_mismatches, summarize_mismatches
from olmo_hybrid.convert.diff_pairs import pair_weights
from olmo_hybrid.convert.hf.config_keys import INERT_KEYS, neutral_values
from olmo_hybrid.convert.hf.files import ADAPTER
from olmo_hybrid.convert.hf.model import layer_of
from olmo_hybrid.convert.hf.runtime_files import ADAPTER_WEIGHTS, content_digest, runtime_files
from olmo_hybrid.convert.metadata.provenance import ID_KEYS
from olmo_hybrid.convert.options import DiffOptions
from olmo_hybrid.convert.parts import DeltaNet
from olmo_hybrid.convert.settings.setting import keys_with_a_default
from olmo_hybrid.convert.source import HfSource, ModelSource, NativeSource, open_model
from olmo_hybrid.convert.weights.changes import Change, measure_changes

DIFF_VERSION = 1
_BOOKKEEPING_KEYS = {"_name_or_path", "transformers_version", "_commit_hash", "_from_model_config"}
# These keys have several spellings. Comparing the architectures covers all of them.
_COMPARED_BY_MEANING = (
    "hidden_act",
    *keys_with_a_default(DeltaNet),
    "max_position_embeddings",
    "num_local_experts",
    "rope_parameters",
    "rope_scaling",
)


@dataclass(frozen=True)
class Changed:
    """How much a tensor has changed, or all the tensors of a layer."""

    name: str
    layer: int | None
    relative: float
    """The norm of the difference, divided by the norm of A's values."""
    max_abs: float


@dataclass(frozen=True)
class Diff:
    """The result of `diff`."""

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
        """Whether no difference was found."""
        changed = any(tensor.max_abs for tensor in self.tensors)
        return not (changed or self.config or self.tokenizer or self.unpaired or self.files)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` reports."""
        return {"version": DIFF_VERSION, "same": self.same} | asdict(self)


@keyword_options(DiffOptions)
def diff(a: Location, b: Location, options: DiffOptions) -> Diff:
    """Compare the weights, configs, tokenizers and code of two models. Bad input raises `Refusal`.

    Args:
        a: A native checkpoint, a Hugging Face folder or a Hub id.
        b: The model to compare it with, in either format.
    """
    first = _open(a, options)
    second = _open(b, options)
    notes = list(dict.fromkeys(first.notes + second.notes))
    tokenizer_differences = []
    if first.tokenizer and second.tokenizer:
        tokenizer_differences = first.tokenizer.differences(second.tokenizer)
    elif first.tokenizer or second.tokenizer:
        notes.append(f"Only {'A' if first.tokenizer else 'B'} has a tokenizer at hand.")

    pairs, unpaired = pair_weights(first, second)
    config_differences = list(dict.fromkeys(_config_differences(first, second)))
    file_differences = list(_file_differences(first, second))
    tensor_changes = measure_changes(pairs, options.progress)
    first.check_unchanged()
    second.check_unchanged()

    total = Change()
    layer_changes: dict[str, Change] = defaultdict(Change)
    for name, change in tensor_changes.items():
        layer = layer_of(name)
        layer_changes[name if layer is None else f"layers.{layer}"].add(change)
        total.add(change)
    if total.max_abs and total.is_rounding:
        notes.append("The weights differ only by rounding to the narrower dtype.")
    return Diff(
        a=first.name,
        b=second.name,
        config=config_differences,
        tokenizer=tokenizer_differences,
        unpaired=unpaired,
        tensors=_summarize(tensor_changes),
        layers=_summarize(layer_changes),
        notes=notes,
        files=file_differences,
    )


def _open(location: Location, options: DiffOptions) -> ModelSource:
    model = open_model(location, config=options.config, allow_remote=True)
    if isinstance(model, NativeSource):
        model.check_unchanged()
        # The mappings of a model that does not convert leave some of its tensors out.
        if not model.support.reasons or model.support.custom_code_helps:
            model.check_shapes(model.mappings(model.family))
    elif is_hub_id(location) and model.folder.has(ADAPTER):
        # This adds the files to the same snapshot, whose folder is named after its commit.
        local_or_hub(location, ADAPTER_WEIGHTS, model.folder.name)
    return model


def _summarize(changes: dict[str, Change]) -> list[Changed]:
    return [
        Changed(name, layer_of(name), change.relative, change.max_abs)
        for name, change in changes.items()
    ]


def _file_differences(a: ModelSource, b: ModelSource) -> Iterator[str]:
    """Compare the code, adapters and extra weights that a runtime would load."""
    digests_a = _file_digests(a, b)
    digests_b = _file_digests(b, a)
    for file in sorted(digests_a.keys() & digests_b.keys()):
        if digests_a[file] != digests_b[file]:
            yield f"{file} differs"
    for file in sorted(digests_a.keys() - digests_b.keys()):
        yield f"{file} is only in A"
    for file in sorted(digests_b.keys() - digests_a.keys()):
        yield f"{file} is only in B"


def _file_digests(model: ModelSource, other: ModelSource) -> dict[str, str]:
    if not isinstance(model, HfSource):
        return {}
    files = set(runtime_files(model.folder))
    if isinstance(other, NativeSource):
        # A native checkpoint has no code. Our bundled modeling file stands for OLMo-core's.
        files -= _released_code(model)
    return {file: content_digest(model.folder, file) for file in files}


def _released_code(source: HfSource) -> set[str]:
    """Return a model's modeling files, if they are a bundled model just as it was released."""
    return set() if source.model.has_foreign_code else set(source.model.known_code)


def _config_differences(a: ModelSource, b: ModelSource) -> Iterator[str]:
    """Compare what the configs mean, so that two spellings of one setting are no difference."""
    yield from summarize_mismatches(architecture_mismatches(a.architecture, b.architecture, "B"))
    for label, model, other in (("A", a, b), ("B", b, a)):
        others_unsupported = summarize_mismatches(other.unsupported_settings)
        for text in summarize_mismatches(model.unsupported_settings):
            if text not in others_unsupported:
                yield f"in {label} only: {text}"
        if isinstance(model, HfSource):
            for key, value in _extra_keys_with_effect(model, other).items():
                yield f"in {label} only: {shorten(key)} is {shorten(json.dumps(value), 120)}"

    if isinstance(a, HfSource) and isinstance(b, HfSource):
        yield from _shared_key_differences(a.model.config, b.model.config)
    yield from _value_differences(_size_settings(a), _size_settings(b))

    # A native model's token ids depend on its tokenizer, so they are incomplete without one.
    all_ids_known = all(isinstance(model, HfSource) or model.tokenizer for model in (a, b))
    no_tokenizers = a.tokenizer is None and b.tokenizer is None
    if all_ids_known or no_tokenizers:
        for text in _value_differences(a.generation_config, b.generation_config):
            yield f"generation: {text}"


def _size_settings(model: ModelSource) -> dict[str, Any]:
    """Return the settings that comparing the architectures leaves out."""
    return {
        "vocab_size": model.architecture.vocab_size,
        "tie_word_embeddings": model.architecture.tie_word_embeddings,
        "max_position_embeddings": model.max_position_embeddings,
    }


def _shared_key_differences(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    """Compare the keys that two Hugging Face configs both have."""
    keys = a.keys() & b.keys()
    for key in _COMPARED_BY_MEANING:
        # When transformers saves a config, it replaces a null in these keys by its meaning.
        if a.get(key) is None or b.get(key) is None:
            keys.discard(key)
    return _value_differences({key: a[key] for key in keys}, {key: b[key] for key in keys})


def _extra_keys_with_effect(source: HfSource, other: ModelSource) -> dict[str, Any]:
    """Return the config keys that only `source` has, unless they are known to change nothing."""
    config = source.model.config
    family = source.family
    written = family.write(source.architecture)
    neutral = neutral_values(config, written, family)
    for key, default in family.defaults.items():
        neutral[key] = (*neutral.get(key, ()), default)
    rope_settings = written | (written.get("rope_parameters") or {})
    neutral["rope_theta"] = (rope_settings.get("rope_theta"),)
    # Without a dtype in the config, runtimes take that of the weights.
    stored_dtypes = tuple({tensor.dtype.name for tensor in source.tensors.values()})
    neutral["dtype"] = stored_dtypes
    neutral["torch_dtype"] = stored_dtypes

    ignored = {*_BOOKKEEPING_KEYS, *_COMPARED_BY_MEANING, *family.free_keys}
    ignored.update(INERT_KEYS - neutral.keys())
    if isinstance(other, HfSource):
        ignored.update(other.model.config)
    if isinstance(other, NativeSource) or (source.generation_config and other.generation_config):
        # The ids in the generation configs take precedence, and those are compared.
        ignored.update(ID_KEYS)
    if _released_code(source):
        ignored.add("auto_map")
    return {
        key: value
        for key, value in config.items()
        if key not in ignored and value is not None and value not in neutral.get(key, ())
    }


def _value_differences(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    for key in sorted((a.keys() | b.keys()) - _BOOKKEEPING_KEYS):
        if a.get(key) != b.get(key):
            text_a = shorten(json.dumps(a.get(key)), 120)
            text_b = shorten(json.dumps(b.get(key)), 120)
            yield f"{key} is {text_a}, but B has {text_b}"
