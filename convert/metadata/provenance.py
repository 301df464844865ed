"""What `import` notes of a Hugging Face model, so that exports of later steps can give it back.

OLMo-core's config has no place for these facts, and a training script saves only its own config.
So a step is traced to its import by the record in that config, or else by its `load_path`.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint, nested_value
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, check_version, read_object
from olmo_hybrid.checkpoint.storage.downloads import HubFolder, Snapshot
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.hf.files import (
    CARD,
    GENERATION,
    LICENSE_PATTERNS,
    TOKENIZER_PATTERNS,
    is_license_file,
)
from olmo_hybrid.convert.settings import values as v

KEY = "olmo_hybrid_import"
VERSION = 1
BOS, EOS, PAD = ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

_LICENCE_FIELDS = ("license", "license_name", "license_link")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_BOOKKEEPING = ("transformers_version", "_from_model_config", "_commit_hash")
_MAX_STAGES = 16
_SIZES = ("d_model", "n_layers", "vocab_size")


@dataclass(frozen=True)
class Provenance:
    length: int
    vocab: int
    """Without the rows that --pad-vocab added."""
    token_ids: dict[str, Any] = field(default_factory=dict)
    """The `*_token_id` keys of config.json."""
    generation: dict[str, Any] = field(default_factory=dict)
    card: dict[str, str] = field(default_factory=dict)
    """The licence fields of the model card."""
    licence_files: list[str] = field(default_factory=list)
    has_tokenizer: bool = True
    repo: str | None = None
    commit: str | None = None
    subfolder: str = ""
    """Of the repo, where the model is not at its root."""
    float32_tensors: list[str] = field(default_factory=list)
    """The tensors that a 16-bit model stores in float32, by their Hugging Face names."""

    def to_record(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_record(cls, record: Any, where: str) -> "Provenance":
        if isinstance(record, dict):
            check_version(record, VERSION, f"{KEY} in {where}")
            record = {"subfolder": "", "float32_tensors": []} | record
        return cls(**v.checked_record(record, _KINDS, f"{KEY} in {where}"))


_KINDS = {
    "length": v.LENGTH,
    "vocab": v.SIZE,
    "token_ids": v.OBJECT,
    "generation": v.OBJECT,
    "card": v.OBJECT,
    "licence_files": v.any_number_of(v.TEXT),
    "has_tokenizer": v.FLAG,
    "repo": v.optional(v.TEXT),
    "commit": v.optional(v.TEXT),
    "subfolder": v.TEXT,
    "float32_tensors": v.any_number_of(v.TEXT),
}


def provenance_of(
    folder: Folder | None, config: dict[str, Any], family: Family, vocab: int, repo: str | None
) -> Provenance:
    """Of a Hugging Face model. Without `folder`, only its config is known."""
    ids = {key: config.get(key) for key in ID_KEYS}
    length = family.view(config).get("max_position_embeddings", v.LENGTH)
    if folder is None:
        return Provenance(length, vocab, ids, ids, has_tokenizer=False)
    generation = read_object(folder, GENERATION) if folder.has(GENERATION) else {}
    paths = folder.path.iterdir() if isinstance(folder, LocalFolder) else ()
    return Provenance(
        length,
        vocab,
        token_ids=ids,
        generation={k: value for k, value in generation.items() if k not in _BOOKKEEPING} or ids,
        card=_card_licence(folder),
        licence_files=sorted(p.name for p in paths if is_license_file(p.name) and p.is_file()),
        has_tokenizer=folder.has("tokenizer.json"),
        repo=repo,
        commit=folder.source.revision if isinstance(folder, Snapshot) else None,
        subfolder=folder.source.subfolder if isinstance(folder, Snapshot) else "",
    )


def _card_licence(folder: Folder) -> dict[str, str]:
    """Many models state their licence only in the front matter of their card."""
    if not folder.has(CARD):
        return {}

    import yaml

    text = folder.read_whole(CARD, MAX_BYTES).decode("utf-8-sig", errors="replace").lstrip()
    if not text.startswith("---"):
        return {}
    try:
        # This loader expands no merge keys, which a small file can make grow exponentially.
        fields = yaml.load(text.partition("\n---")[0], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    return {
        key: fields[key]
        for key in _LICENCE_FIELDS
        if isinstance(fields.get(key), str) and fields[key] not in _YAML_NULLS
    }


@dataclass(frozen=True)
class Lineage:
    origin: Provenance | None
    folder: Folder | None = None
    """The first model's tokenizer and licence files, where they are within reach."""

    def files(self) -> Folder:
        """Where the imported tokenizer and licence files are."""
        if self.folder:
            return self.folder
        if self.origin and self.origin.repo:
            source = HubFolder(self.origin.repo, self.origin.commit, self.origin.subfolder)
            return source.download([*TOKENIZER_PATTERNS, *LICENSE_PATTERNS])
        raise Refusal(
            "not_found", "the import that it was trained from is not at its trainer.load_path"
        )


def trace_lineage(checkpoint: Checkpoint) -> Lineage:
    record = checkpoint.experiment.get(KEY)
    own = None if record is None else Provenance.from_record(record, f"{checkpoint.step}/{CONFIG}")
    if checkpoint.base and (files := checkpoint.base.files):
        if "model_type" in read_object(files, CONFIG):
            return Lineage(own, files)
        # A native base has a history of its own.
        checkpoint = replace(checkpoint, saved=replace(checkpoint.saved, step=files), base=None)
    sizes = [checkpoint.model.get(key) for key in _SIZES]
    for folder, experiment in _stages(checkpoint):
        # An earlier stage that cannot be read is as one that is gone.
        with suppress(Refusal):
            if [nested_value(experiment, "model", key) for key in _SIZES] != sizes:
                break
            kind = read_manifest(folder).get("kind")
            is_copy = kind == "average" and KEY in experiment
            if kind == "import" or (is_copy and (folder / "tokenizer").has("tokenizer.json")):
                origin = _origin_of_import(folder, experiment)
                if own in (None, origin):
                    return Lineage(origin, folder / "tokenizer")
            elif own is None and KEY in experiment:
                own = Provenance.from_record(experiment[KEY], f"{folder}/{CONFIG}")
    return Lineage(own)


def _origin_of_import(folder: Folder, experiment: dict[str, Any]) -> Provenance:
    # Release 0.1.0 wrote no record, but its config has these two facts.
    facts = Provenance(
        nested_value(experiment, "train_module", "max_sequence_length"),
        nested_value(experiment, "dataset", "tokenizer", "vocab_size"),
        has_tokenizer=(folder / "tokenizer").has("tokenizer.json"),
    )
    return Provenance.from_record(experiment.get(KEY, facts.to_record()), f"{folder}/{CONFIG}")


def _stages(checkpoint: Checkpoint) -> Iterator[tuple[Folder, dict[str, Any]]]:
    """The step, what its training started from, and so on back."""
    stage: tuple[Folder, dict[str, Any]] | None = checkpoint.step, checkpoint.experiment
    for _ in range(_MAX_STAGES):
        if stage is None:
            return
        yield stage
        path = nested_value(stage[1], "trainer", "load_path") or stage[1].get("load_path")
        stage = _loaded_from(stage[0], path) if isinstance(path, str) else None


def _loaded_from(step: Folder, load_path: str) -> tuple[Folder, dict[str, Any]] | None:
    with suppress(Refusal, OSError, ValueError):
        for folder in earlier_folders(
            step, load_path.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
        ):
            if folder.has(CONFIG):
                return folder, read_object(folder, CONFIG)
    return None


def earlier_folders(step: Folder, load_path: str) -> Iterator[Folder]:
    """A config is outside text, so it never sends us to another server than the step's own."""
    if not isinstance(step, LocalFolder):
        root = str(step / "/")
        if (shown := str(ParsedLocation(load_path))).startswith(f"{root}/"):
            yield step / shown.removeprefix(root)
    elif not ParsedLocation(load_path).is_url:
        # A relative path starts where training ran, which is usually above its steps.
        for start in (*step.path.parents, Path.cwd()):
            path = start / local_path(load_path)
            # The Trainer also takes a run's folder, whose steps all have one origin.
            yield from map(LocalFolder, (path, *sorted(path.glob("step[0-9]*"))[:1]))
