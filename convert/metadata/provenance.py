"""Record which Hugging Face model was imported, and find that record again from a later step.

An export of a fine-tuned model should get the original's license, token ids and generation config
back. OLMo-core's config has no fields for these, and a training script saves only its own config.
So the record is looked for in a step's config, and then along the chain of `load_path` settings.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint, nested_value
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.documents import (
    MAX_BYTES,
    check_version,
    read_object,
    whole_floats_as_ints,
)
from olmo_hybrid.checkpoint.storage.downloads import HubFolder, Snapshot
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.hf.files import (
    CARD,
    GENERATION,
    LICENSE_PATTERNS,
    TOKENIZER_PATTERNS,
    is_license_file,
    read_optional_object,
)
from olmo_hybrid.convert.options import MAX_SEQUENCE_LENGTH
from olmo_hybrid.convert.settings.values import LENGTH

IMPORT_KEY = "olmo_hybrid_import"
"""The record's key in an experiment config."""
VERSION = 1

BOS = "bos_token_id"
EOS = "eos_token_id"
PAD = "pad_token_id"
ID_KEYS = (BOS, EOS, PAD)
MAX_VOCAB_SIZE = 1 << 24

_LICENSE_FIELDS = ("license", "license_name", "license_link")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_BOOKKEEPING_KEYS = ("transformers_version", "_from_model_config", "_commit_hash")
_MAX_TRAINING_STAGES = 16
_MODEL_SIZE_KEYS = ("d_model", "n_layers", "vocab_size")


@dataclass(frozen=True)
class Provenance:
    """The record of an imported model. Its field names are JSON keys, so they cannot change."""

    length: int = field(metadata={"ge": 1, "le": MAX_SEQUENCE_LENGTH})
    """Its `max_position_embeddings`."""
    vocab: int = field(metadata={"ge": 1, "le": MAX_VOCAB_SIZE})
    """Its `vocab_size`, without the rows that --pad-vocab added."""
    token_ids: dict[str, Any] = field(default_factory=dict)
    """The `*_token_id` keys of its config.json."""
    generation: dict[str, Any] = field(default_factory=dict)
    """Its generation_config.json."""
    card: dict[str, Any] = field(default_factory=dict)
    """The license fields of its model card."""
    licence_files: list[str] = field(default_factory=list)
    has_tokenizer: bool = True
    repo: str | None = None
    commit: str | None = None
    subfolder: str = ""
    """The model's folder within the repo."""
    float32_tensors: list[str] = field(default_factory=list)
    """The tensors that a 16-bit model stores in float32, by their Hugging Face names."""

    def to_record(self) -> dict[str, Any]:
        """Return the JSON object to store."""
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_record(cls, record: Any, file: str) -> "Provenance":
        """Validate a JSON object that was stored in `file`."""
        where = f"{IMPORT_KEY} in {file}"
        if isinstance(record, dict):
            check_version(record, VERSION, where)
            # In the generation config, 2.0 must stay a float.
            sizes = {key: whole_floats_as_ints(record.get(key)) for key in ("length", "vocab")}
            record = record | sizes
        return parse_record(cls, record, where)


def provenance_of(
    folder: Folder | None, config: dict[str, Any], family: Family, vocab_size: int, repo: str | None
) -> Provenance:
    """Return the record for a Hugging Face model.

    Args:
        folder: The model's folder, or None if only its config is known.
        config: Its config.
        family: Its family, which has the defaults for the config.
        vocab_size: Its vocabulary size.
        repo: Its Hub id, if it is from the Hub.
    """
    ids = {key: config.get(key) for key in ID_KEYS}
    length = HfConfig(config, family.defaults).get("max_position_embeddings", LENGTH)
    if folder is None:
        return Provenance(length, vocab_size, token_ids=ids, generation=ids, has_tokenizer=False)

    generation = read_optional_object(folder, GENERATION)
    for key in _BOOKKEEPING_KEYS:
        generation.pop(key, None)
    license_files = []
    if isinstance(folder, LocalFolder):
        for path in folder.path.iterdir():
            if is_license_file(path.name) and path.is_file():
                license_files.append(path.name)
    return Provenance(
        length,
        vocab_size,
        token_ids=ids,
        generation=generation or ids,
        card=_license_in_card(folder),
        licence_files=sorted(license_files),
        has_tokenizer=folder.has("tokenizer.json"),
        repo=repo,
        commit=folder.source.revision if isinstance(folder, Snapshot) else None,
        subfolder=folder.source.subfolder if isinstance(folder, Snapshot) else "",
    )


def _license_in_card(folder: Folder) -> dict[str, str]:
    """Return the license fields of a model card. Many models state their license only there."""
    if not folder.has(CARD):
        return {}

    import yaml

    text = folder.read_whole(CARD, MAX_BYTES).decode("utf-8-sig", errors="replace").lstrip()
    if not text.startswith("---"):
        return {}
    front_matter = text.partition("\n---")[0]
    try:
        # This loader expands no merge keys, with which a small file could fill the memory.
        fields = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    return {
        key: fields[key]
        for key in _LICENSE_FIELDS
        if isinstance(fields.get(key), str) and fields[key] not in _YAML_NULLS
    }


@dataclass(frozen=True)
class Lineage:
    """The Hugging Face model that a checkpoint's training started from."""

    origin: Provenance | None
    """None if the model was trained from scratch, or if its import cannot be found."""
    folder: Folder | None = None
    """The folder with that model's tokenizer and license files, if it was found."""

    def files(self) -> Folder:
        """Return the folder with the tokenizer and license files, downloading them if need be."""
        if self.folder:
            return self.folder
        if self.origin and self.origin.repo:
            source = HubFolder(self.origin.repo, self.origin.commit, self.origin.subfolder)
            return source.download([*TOKENIZER_PATTERNS, *LICENSE_PATTERNS])
        raise Refusal(
            "not_found",
            "The import that the step was trained from is not at its trainer.load_path.",
            "Move the import back there.",
        )

    def license_files(self, notes: list[str]) -> dict[str, bytes]:
        """Return the contents of the license files. If they are gone, say so in `notes`."""
        if self.origin is None:
            return {}
        names = [name for name in self.origin.licence_files if is_license_file(name)]
        try:
            return {name: self.files().read_whole(name, MAX_BYTES) for name in names}
        except Refusal:
            notes.append(
                f"The imported model's {join_names(names)} could not be found. "
                "Copy it into the export."
            )
            return {}


def trace_lineage(checkpoint: Checkpoint) -> Lineage:
    """Find the Hugging Face model that a checkpoint's training started from."""
    origin = None
    record = checkpoint.experiment.get(IMPORT_KEY)
    if record is not None:
        origin = Provenance.from_record(record, f"{checkpoint.step}/{CONFIG}")
    if checkpoint.base and checkpoint.base.files:
        base_folder = checkpoint.base.files
        if "model_type" in read_object(base_folder, CONFIG):
            return Lineage(origin, base_folder)
        # The base model is a native checkpoint, so the search goes on from there.
        base_weights = replace(checkpoint.saved, step=base_folder)
        checkpoint = replace(checkpoint, saved=base_weights, base=None)

    sizes = [checkpoint.model.get(key) for key in _MODEL_SIZE_KEYS]
    for folder, experiment in _training_stages(checkpoint):
        if [nested_value(experiment, "model", key) for key in _MODEL_SIZE_KEYS] != sizes:
            # Some other model is now stored at that path.
            break
        # An earlier stage that cannot be read counts as one that is gone.
        with suppress(Refusal):
            if _has_imported_files(folder, experiment):
                imported = _read_import_record(folder, experiment)
                if origin is None or origin == imported:
                    return Lineage(imported, folder / "tokenizer")
            elif origin is None and IMPORT_KEY in experiment:
                origin = Provenance.from_record(experiment[IMPORT_KEY], f"{folder}/{CONFIG}")
    return Lineage(origin)


def _has_imported_files(folder: Folder, experiment: dict[str, Any]) -> bool:
    """Return whether a step is an import, or an average with a copy of an import's files."""
    kind = read_manifest(folder).kind
    if kind == "average":
        return IMPORT_KEY in experiment and (folder / "tokenizer").has("tokenizer.json")
    return kind == "import"


def _read_import_record(folder: Folder, experiment: dict[str, Any]) -> Provenance:
    if IMPORT_KEY in experiment:
        record = experiment[IMPORT_KEY]
    else:
        # Release 0.1.0 wrote no record, but its config has the main facts.
        record = {
            "version": VERSION,
            "length": nested_value(experiment, "train_module", "max_sequence_length"),
            "vocab": nested_value(experiment, "dataset", "tokenizer", "vocab_size"),
            "has_tokenizer": (folder / "tokenizer").has("tokenizer.json"),
        }
    return Provenance.from_record(record, f"{folder}/{CONFIG}")


def _training_stages(checkpoint: Checkpoint) -> Iterator[tuple[Folder, dict[str, Any]]]:
    """Yield the folder and config of a step, of the step that its training loaded, and so on."""
    folder = checkpoint.step
    experiment = checkpoint.experiment
    for _ in range(_MAX_TRAINING_STAGES):
        yield folder, experiment
        load_path = nested_value(experiment, "trainer", "load_path") or experiment.get("load_path")
        if not isinstance(load_path, str):
            return
        earlier_stage = _find_loaded_step(folder, load_path)
        if earlier_stage is None:
            return
        folder, experiment = earlier_stage


def _find_loaded_step(step: Folder, load_path: str) -> tuple[Folder, dict[str, Any]] | None:
    path = load_path.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
    with suppress(Refusal, OSError, ValueError):
        for folder in resolve_config_path(step, path):
            if folder.has(CONFIG):
                return folder, read_object(folder, CONFIG)
    return None


def resolve_config_path(step: Folder, path: str) -> Iterator[Folder]:
    """Yield the locations that a path in a step's config may refer to.

    A config is not trusted, so these are never on another server than the step's own.
    """
    parsed = ParsedLocation(path)
    if not isinstance(step, LocalFolder):
        server_root = str(step / "/")
        if str(parsed).startswith(f"{server_root}/"):
            yield step / str(parsed).removeprefix(server_root)
    elif not parsed.is_url:
        # A relative path starts where training ran, which is usually above its steps.
        for start in (*step.path.parents, Path.cwd()):
            candidate = start / local_path(path)
            # The Trainer also takes a run's folder. All of its steps have the same origin.
            run_steps = sorted(candidate.glob("step[0-9]*"))
            yield LocalFolder(candidate)
            if run_steps:
                yield LocalFolder(run_steps[0])
