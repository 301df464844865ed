"""Open a checkpoint, with its own config or with the architecture of a Hugging Face model."""

from contextlib import nullcontext
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, brief, fatal
from olmo_hybrid.checkpoint.native.saved import CONFIG, Saved
from olmo_hybrid.checkpoint.native.step import Base, Checkpoint, setting
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_file, read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, is_repo_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.places import Location, Place, local_path

from ..hf.files import CARD, LICENCE_PATTERNS, TOKENIZER_PATTERNS
from ..usage.origin import earlier_folders
from .borrowing import Lender, borrowed

_MAX_BASES = 8
_WITHOUT_WEIGHTS = [CONFIG, CARD, *TOKENIZER_PATTERNS, *LICENCE_PATTERNS]


def open_source(source: Location, config: Location | None = None) -> Checkpoint:
    return with_config(Saved.find(source), config)


def with_config(saved: Saved, config: Location | None) -> Checkpoint:
    """`config` is an experiment config, or a Hugging Face config, folder or Hub id."""
    with nullcontext() if config is None else fatal():
        lender = Lender(saved.own_config(), saved.step) if config is None else _given(config)
        runs: list[dict[str, Any]] = []
        while run := _fine_tuning(lender.config):
            if len(runs) == _MAX_BASES:
                raise Refusal(f"The base models of {saved.step} lead in a circle. Pass --config.")
            runs.append(run)
            lender = _base_of(run, lender.folder if len(runs) > 1 else saved.step)
        if not runs and "model_type" not in lender.config:
            return Checkpoint.of(saved, lender.config)
    experiment, notes = borrowed(lender, saved.index.tensors, runs[0] if runs else None)
    name = lender.repo or lender.place
    note = (
        f"The architecture was borrowed from {name}. Only the tensors' shapes confirm it: if "
        "training changed RoPE, a window or an epsilon, pass its own config as --config."
    )
    return Checkpoint.of(saved, experiment, Base(name, lender.folder, [note, *notes]))


def _fine_tuning(config: dict[str, Any]) -> dict[str, Any] | None:
    """open-instruct's arguments, which its scripts save in sections or flat."""
    run = config["model"] if isinstance(config.get("model"), dict) else config
    if "model_type" in config or "d_model" in run or "model_name_or_path" not in run:
        return None
    return {"max_seq_length": setting(config, "training", "max_seq_length")} | run


def _given(config: Location) -> Lender:
    if is_hub_id(config) and "/" in str(config) and not str(config).endswith(".json"):
        return _from_hub(str(config), None)
    path, shown = local_path(config), str(Place(config))
    if not Place(config).is_url and (path.is_dir() or path.name == CONFIG):
        folder = LocalFolder(path if path.is_dir() else path.parent)
        return Lender(read_object(folder, CONFIG), folder, shown)
    return Lender(parse_object(read_file(config), shown), None, shown)


def _from_hub(repo: str, revision: str | None) -> Lender:
    folder = local_or_hub(repo, _WITHOUT_WEIGHTS, revision)
    return Lender(read_object(folder, CONFIG), folder, repo, repo)


def _base_of(run: dict[str, Any], step: Folder | None) -> Lender:
    name, revision = str(run["model_name_or_path"]), run.get("model_revision")
    for folder in earlier_folders(step, name) if step else ():
        if folder.has(CONFIG):
            return Lender(read_object(folder, CONFIG), folder, str(folder))
    cause = "it is not within reach of the step"
    if is_repo_id(name) and is_hub_id(name):
        try:
            return _from_hub(name, str(revision) if revision else None)
        except Refusal as refusal:
            cause = str(refusal).partition(". ")[0]
    raise Refusal(
        f"The step's config only names its base model, {brief(name)}, and {cause}. "
        "Pass that model's folder or Hub id as --config."
    )
