"""Find a step's model tensors, whatever form they are stored in."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.formats import dcp
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.formats.safetensors_files import SINGLE, read_safetensors
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, whole_tensor, workers_for
from olmo_hybrid.checkpoint.formats.torch_files import open_archive
from olmo_hybrid.checkpoint.native.older_schemas import current_tensor_name
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, free_bytes, open_folder
from olmo_hybrid.checkpoint.storage.locations import Location

CONFIG = "config.json"

_SPARE_BYTES = 1 << 30
_UNSHARDED = (SINGLE, "model.pt")
# The suffix is the callback's `output_suffix`. The Trainer uses "tmp" for a save under way.
_MERGED_STEP = re.compile(r"step([0-9]{1,12})-(?!tmp$).+")
_PLAIN_STEP = re.compile(r"step([0-9]{1,12})")
_TRAINER_METADATA = ".metadata.json"
_PREFIX = re.compile(r"^model(_buffer)?\.")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_checkpoint_wrapped_module)\.")


class Index(NamedTuple):
    tensors: dict[str, StoredTensor]
    """By the current schema's names, without `model.`."""
    file_sizes: dict[str, int]
    tail: bytes
    """The listing's last bytes, which tell one save from the next even where a server does not."""
    digest: str


@dataclass
class SavedWeights:
    """A step's weights, before any config says what they are. Tensors are read only when asked."""

    step: Folder
    weights: Folder
    listing: str
    """The file that lists the tensors."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, source: Location) -> "SavedWeights":
        return cls(*_find_weights(open_folder(source)))

    @property
    def form(self) -> str:
        return "distributed checkpoint" if self.listing == dcp.INDEX else self.listing

    @cached_property
    def index(self) -> Index:
        weights, file = self.weights, self.listing
        tail = weights.tail(file)
        if file == dcp.INDEX:
            data = weights.read_whole(file, dcp.MAX_INDEX_BYTES)
            found = dcp.read_index(weights, data, _model_names)
            index = Index(*found, tail, hashlib.sha256(data).hexdigest())
        else:
            index = Index(_read_unsharded(weights, file), {}, tail, "")
        if not index.tensors:
            raise Refusal(
                "no_weights",
                f"{weights}/{file} lists no model tensors. Pass a checkpoint of a model.",
            )
        return index

    def has_config(self) -> bool:
        """Whether the step has a config, or is a merged step whose run has one."""
        return bool(config_folders(self.step))

    def own_config(self) -> dict[str, Any]:
        """Read the step's config, or the run's for a merged step. `notes` then says so."""
        folders = config_folders(self.step)
        if not folders:
            raise Refusal(
                "missing_config",
                f"{self.step} has no {CONFIG}. Pass the experiment config with --config.",
            )
        experiment, *others = (read_object(folder, CONFIG) for folder in folders)
        if "model_type" in experiment:
            raise _already_converted(folders[0])
        if any(other.get("model") != experiment.get("model") for other in others):
            raise Refusal(
                "ambiguous_config",
                f"{self.step} has no {CONFIG}, and the model changed between {folders[0].name} "
                f"and {folders[1].name}. Pass the right one's config with --config.",
            )
        if folders[0] is not self.step:
            self.notes = [
                f"{self.step.name} has no {CONFIG}, so its run's was used: {folders[0]}/{CONFIG}."
            ]
        return experiment

    def check_files(self) -> None:
        """Refuse unless every shard is whole, and every file is still of the save that was opened.

        Call it before the long work, which ties each shard to this save, and again after.
        """
        folder, (by_name, sizes, tail, _) = self.weights, self.index
        tensors = list(by_name.values())
        starts = {c.file: c.start for tensor in tensors for c in tensor.chunks}
        probes = (Task(partial(folder.probe, file, starts[file])) for file in sizes)
        run_tasks(probes, workers_for(tensors))
        for file, needed in sizes.items():
            if folder.versions[file].size < needed:
                raise folder.truncated(file, needed)
        if folder.tail(self.listing) != tail:
            raise folder.changed(self.listing)

    def read_once(self, out: Path, needed: int) -> AbstractContextManager[object]:
        """Keep remote weights on the disk of `out` for a second pass, if it has room besides."""
        nbytes = sum(tensor.nbytes for tensor in self.index.tensors.values())
        has_room = free_bytes(out) > needed + 1.1 * nbytes + _SPARE_BYTES
        return self.weights.read_once(out) if has_room else nullcontext()

    def stamp(self) -> str | None:
        """After `check_files`: a digest that changes whenever any weight file is written.

        None where a server gives neither an ETag nor a date.
        """
        versions = [self.weights.versions[file] for file in (self.listing, *self.index.file_sizes)]
        digest = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
        return digest if all(version.tag for version in versions) else None


def config_folders(step: Folder) -> list[Folder]:
    """Return the folders whose config describes a step: none, one, or two that must agree.

    OLMo-core's ModelMergeCallback writes only weights, to `stepN-merged` among the run's steps.
    The run need not have saved or kept `stepN`, so the steps on both sides of it may stand in.
    """
    if step.has(CONFIG):
        return [step]
    merged = _MERGED_STEP.fullmatch(step.name)
    if not merged or step.has(_TRAINER_METADATA):
        return []
    run, number = step.parent, int(merged[1])
    if (run / f"step{number}").has(CONFIG):
        return [run / f"step{number}"]
    if not isinstance(run, LocalFolder):
        # A remote run cannot be listed, and its first step may be of an earlier stage.
        return []
    steps = {}
    for path in run.path.glob(f"step*/{CONFIG}"):
        if plain := _PLAIN_STEP.fullmatch(path.parent.name):
            steps[int(plain[1])] = run / path.parent.name
    before = max((other for other in steps if other < number), default=None)
    after = min((other for other in steps if other > number), default=None)
    return [steps[other] for other in (before, after) if other is not None]


def _find_weights(folder: Folder) -> tuple[Folder, Folder, str]:
    """The step folder, the folder of the weights, and the file that lists them."""
    if folder.name.endswith((".pt", ".safetensors")) and folder.parent.has(folder.name):
        return folder.parent, folder.parent, folder.name
    if (folder / WEIGHTS_FOLDER).has(dcp.INDEX):
        return folder, folder / WEIGHTS_FOLDER, dcp.INDEX
    for file in (dcp.INDEX, *_UNSHARDED):
        if folder.has(file):
            return folder.parent if folder.name == WEIGHTS_FOLDER else folder, folder, file
    if folder.has(CONFIG) and "model_type" in read_object(folder, CONFIG):
        raise _already_converted(folder)
    if isinstance(folder, LocalFolder):
        if not folder.path.exists():
            raise Refusal(
                "not_found", f"{folder} does not exist. Pass a step folder, such as run/step1000."
            )
        if steps := sorted(path.name for path in folder.path.glob("step[0-9]*")):
            raise Refusal(
                "whole_run",
                f"{folder} is a whole run ({join_names(steps, 3)}). Pass one step folder, or convert "
                f"them all with: olmo-hybrid series {folder} OUT",
            )
    access = "" if isinstance(folder, LocalFolder) else ", or access to it is denied"
    raise Refusal(
        "no_weights",
        f"{folder} has no {WEIGHTS_FOLDER}/{dcp.INDEX}, {' or '.join(_UNSHARDED)}{access}. "
        "Pass a step folder whose save is complete, with its hidden files.",
    )


def _already_converted(place: object) -> Refusal:
    return Refusal(
        "already_converted",
        f"{place} is a Hugging Face model, not an OLMo-core checkpoint. Check it with: "
        f"olmo-hybrid parity SOURCE {place}, or make a checkpoint of it with: "
        f"olmo-hybrid import {place} OUT",
    )


def _model_names(keys: Iterable[str]) -> dict[str, str]:
    every = list(keys)
    nested = [key for key in every if key.startswith("model.")]
    masters = [key for key in every if key.endswith(dcp.MAIN)]
    buffers = [key for key in every if key.startswith("model_buffer.")]
    names = {
        key: current_tensor_name(_WRAPPERS.sub("", _PREFIX.sub("", key)).removesuffix(dcp.MAIN))
        for key in ((nested or masters) + buffers if nested or masters else every)
        if not key.startswith("optim.")
    }
    seen: dict[str, str] = {}
    for key, name in names.items():
        if seen.setdefault(name, key) != key:
            raise Refusal(
                "duplicate_tensor",
                f"{seen[name]} and {key} both stand for {name}. Save only one of them.",
            )
    return names


def _read_unsharded(folder: Folder, file: str) -> dict[str, StoredTensor]:
    if file.endswith(".safetensors"):
        stored = read_safetensors(folder, file)
        names = _model_names(stored)
        for key, name in names.items():
            stored[key].name = name
        return {name: stored[key] for key, name in names.items()}
    where = f"{folder}/{file}"
    archive = open_archive(folder, file)
    state = archive.contents
    if isinstance(state, dict) and isinstance(state.get("model"), dict):
        state = state["model"]
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise Refusal(
            "damaged_checkpoint",
            f"{where} holds no state dict. Pass the file that unshard_checkpoint wrote.",
        )
    return {
        name: whole_tensor(name, archive.view(state[key]), folder, file)
        for key, name in _model_names(state).items()
    }
