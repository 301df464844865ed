"""What `import` notes of a Hugging Face model, so that exports of later steps can give it back.

OLMo-core's config has no place for these facts, and a training script saves only its own config.
So a step is traced to its import by the record in that config, or else by its `load_path`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dcp_sink import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.step import CONFIG, Checkpoint, setting
from olmo_hybrid.checkpoint.storage.documents import check_version, read_object
from olmo_hybrid.checkpoint.storage.downloads import local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.places import Place
from olmo_hybrid.checkpoint.storage.staging import read_manifest

from .. import values as v
from ..hf.files import LICENCE_PATTERNS, TOKENIZER_PATTERNS

KEY = "olmo_hybrid_import"
VERSION = 1

_MAX_STAGES = 16
_SIZES = ("d_model", "n_layers", "vocab_size")


@dataclass(frozen=True)
class Origin:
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

    def to_record(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_record(cls, record: Any, where: str) -> "Origin":
        if isinstance(record, dict):
            check_version(record, VERSION, f"{KEY} in {where}")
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
}


@dataclass(frozen=True)
class Lineage:
    origin: Origin | None
    folder: Folder | None = None
    """The import itself, where it is within reach."""

    def files(self) -> Folder:
        """Where the imported tokenizer and licence files are."""
        if self.folder:
            return self.folder / "tokenizer"
        if self.origin and self.origin.repo:
            patterns = [*TOKENIZER_PATTERNS, *LICENCE_PATTERNS]
            return local_or_hub(self.origin.repo, patterns, self.origin.commit)
        raise Refusal("the import that it was trained from is not at its trainer.load_path")


def trace_lineage(checkpoint: Checkpoint) -> Lineage:
    record = checkpoint.experiment.get(KEY)
    own = None if record is None else Origin.from_record(record, f"{checkpoint.step}/{CONFIG}")
    sizes = [checkpoint.model.get(key) for key in _SIZES]
    for folder, experiment in _stages(checkpoint):
        # An earlier stage that cannot be read is as one that is gone.
        with suppress(Refusal):
            if [setting(experiment, "model", key) for key in _SIZES] != sizes:
                break
            if read_manifest(folder).get("kind") == "import":
                origin = _origin_of_import(folder, experiment)
                if own in (None, origin):
                    return Lineage(origin, folder)
            elif own is None and KEY in experiment:
                own = Origin.from_record(experiment[KEY], f"{folder}/{CONFIG}")
    return Lineage(own)


def _origin_of_import(folder: Folder, experiment: dict[str, Any]) -> Origin:
    # Release 0.1.0 wrote no record, but its config has these two facts.
    facts = Origin(
        setting(experiment, "train_module", "max_sequence_length"),
        setting(experiment, "dataset", "tokenizer", "vocab_size"),
        has_tokenizer=(folder / "tokenizer").has("tokenizer.json"),
    )
    return Origin.from_record(experiment.get(KEY, facts.to_record()), f"{folder}/{CONFIG}")


def _stages(checkpoint: Checkpoint) -> Iterator[tuple[Folder, dict[str, Any]]]:
    """The step, what its training started from, and so on back."""
    stage: tuple[Folder, dict[str, Any]] | None = checkpoint.step, checkpoint.experiment
    for _ in range(_MAX_STAGES):
        if stage is None:
            return
        yield stage
        path = setting(stage[1], "trainer", "load_path") or stage[1].get("load_path")
        stage = _loaded_from(stage[0], path) if isinstance(path, str) else None


def _loaded_from(step: Folder, load_path: str) -> tuple[Folder, dict[str, Any]] | None:
    with suppress(Refusal, OSError, ValueError):
        for folder in _candidates(step, load_path.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")):
            if folder.has(CONFIG):
                return folder, read_object(folder, CONFIG)
    return None


def _candidates(step: Folder, load_path: str) -> Iterator[Folder]:
    """A config is outside text, so it never sends us to another server than the step's own."""
    if not isinstance(step, LocalFolder):
        root = str(step / "/")
        if (shown := str(Place(load_path))).startswith(f"{root}/"):
            yield step / shown.removeprefix(root)
    elif not Place(load_path).is_url:
        # A relative path starts where training ran, which is usually above its steps.
        for start in (*step.path.parents, Path.cwd()):
            path = start / os.path.expanduser(load_path)
            # The Trainer also takes a run's folder, whose steps all have one origin.
            yield from map(LocalFolder, (path, *sorted(path.glob("step[0-9]*"))[:1]))
