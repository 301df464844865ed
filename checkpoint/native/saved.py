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
from olmo_hybrid.checkpoint.formats.archives import open_archive
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.formats.safetensors_files import SAFETENSORS_FILE, read_safetensors
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, whole_tensor, workers_for
from olmo_hybrid.checkpoint.native.older_schemas import current_tensor_name
from olmo_hybrid.checkpoint.parallel import Task, run_tasks
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, free_bytes
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.opening import open_folder

CONFIG = "config.json"

_DISK_MARGIN_BYTES = 1 << 30
_UNSHARDED = (SAFETENSORS_FILE, "model.pt")
# The suffix is the callback's `output_suffix`. The Trainer uses "tmp" while it is saving.
_MERGED_STEP = re.compile(r"step([0-9]{1,12})-(?!tmp$).+")
_PLAIN_STEP = re.compile(r"step([0-9]{1,12})")
_TRAINER_METADATA = ".metadata.json"
_PREFIX = re.compile(r"^model(_buffer)?\.")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_checkpoint_wrapped_module)\.")


class Index(NamedTuple):
    """The list of a step's tensors."""

    tensors: dict[str, StoredTensor]
    """The tensors by their names in the current schema, without `model.`."""
    file_sizes: dict[str, int]
    """The minimum size of each shard."""
    tail: bytes
    """The last bytes of the index file. They show a new save even if a server sends no ETag."""
    digest: str
    """The SHA-256 of a distributed checkpoint's index. It is empty for the other forms."""


@dataclass
class SavedWeights:
    """A step's weight files, without a config. The index is read when it is first needed."""

    step: Folder
    weights: Folder
    listing: str
    """The file that lists the tensors."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, source: Location) -> "SavedWeights":
        """Find the weights of a step folder, its `model_and_optim` or an unsharded file."""
        return cls(*_find_weights(open_folder(source)))

    @property
    def form(self) -> str:
        """How the weights are stored, in words for the user."""
        return "distributed checkpoint" if self.listing == dcp.INDEX else self.listing

    @cached_property
    def index(self) -> Index:
        """The tensors that the step stores. Their values are not read."""
        weights = self.weights
        file = self.listing
        tail = weights.tail(file)
        if file == dcp.INDEX:
            data = weights.read_whole(file, dcp.MAX_INDEX_BYTES)
            tensors, file_sizes = dcp.read_index(weights, data, _model_names)
            index = Index(tensors, file_sizes, tail, hashlib.sha256(data).hexdigest())
        else:
            index = Index(_read_unsharded(weights, file), {}, tail, "")
        if not index.tensors:
            raise Refusal(
                "no_weights",
                f"{weights}/{file} lists no model tensors.",
                "Pass a checkpoint of a model.",
            )
        return index

    def has_config(self) -> bool:
        """Return whether the step has a config, or is a merged step whose run has one."""
        return bool(config_folders(self.step))

    def own_config(self) -> dict[str, Any]:
        """Read the step's config, or the run's for a merged step. `notes` then says so."""
        folders = config_folders(self.step)
        if not folders:
            raise Refusal(
                "missing_config",
                f"{self.step} has no {CONFIG}.",
                "Pass the experiment config with --config.",
            )
        experiment = read_object(folders[0], CONFIG)
        others = [read_object(folder, CONFIG) for folder in folders[1:]]
        if "model_type" in experiment:
            raise _already_converted(folders[0])
        if any(other.get("model") != experiment.get("model") for other in others):
            raise Refusal(
                "ambiguous_config",
                f"{self.step} has no {CONFIG}, and the model changed between {folders[0].name} "
                f"and {folders[1].name}.",
                "Pass the right one's config with --config.",
            )
        if folders[0] is not self.step:
            self.notes = [
                f"{self.step.name} has no {CONFIG}, so its run's was used: {folders[0]}/{CONFIG}."
            ]
        return experiment

    def check_files(self) -> None:
        """Raise an error if a shard is missing or truncated, or the step has been saved again.

        Call this before reading the weights, which records each shard's version, and again after.
        """
        folder = self.weights
        file_sizes = self.index.file_sizes
        tensors = list(self.index.tensors.values())
        starts = {chunk.file: chunk.start for tensor in tensors for chunk in tensor.chunks}
        probes = (Task(partial(folder.probe, file, starts[file])) for file in file_sizes)
        run_tasks(probes, workers_for(tensors))
        for file, needed in file_sizes.items():
            if folder.versions[file].size < needed:
                raise folder.truncated(file, needed)
        if folder.tail(self.listing) != self.index.tail:
            raise folder.changed(self.listing)

    def read_once(self, out: Path, needed: int) -> AbstractContextManager[object]:
        """Return a context that caches remote weights on the disk, if there is enough space.

        Args:
            out: The output folder, whose disk is used.
            needed: The bytes that must stay free for the output itself.
        """
        nbytes = sum(tensor.nbytes for tensor in self.index.tensors.values())
        has_room = free_bytes(out) > needed + 1.1 * nbytes + _DISK_MARGIN_BYTES
        return self.weights.read_once(out) if has_room else nullcontext()

    def stamp(self) -> str | None:
        """Return a digest that changes whenever a weight file does. Call `check_files` first.

        Return None if a server gives neither an ETag nor a date.
        """
        versions = [self.weights.versions[file] for file in (self.listing, *self.index.file_sizes)]
        digest = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
        return digest if all(version.tag for version in versions) else None


def config_folders(step: Folder) -> list[Folder]:
    """Return the folders whose config describes a step: none, one, or two that must agree.

    OLMo-core's ModelMergeCallback writes only weights, to `stepN-merged` among the run's steps.
    The run need not have saved or kept `stepN`, so the steps before and after it are used then.
    """
    if step.has(CONFIG):
        return [step]
    merged = _MERGED_STEP.fullmatch(step.name)
    if not merged or step.has(_TRAINER_METADATA):
        return []
    run = step.parent
    number = int(merged[1])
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
    """Return the step folder, the folder of the weights, and the file that lists them."""
    if folder.name.endswith((".pt", ".safetensors")) and folder.parent.has(folder.name):
        return folder.parent, folder.parent, folder.name
    if (folder / WEIGHTS_FOLDER).has(dcp.INDEX):
        return folder, folder / WEIGHTS_FOLDER, dcp.INDEX
    for file in (dcp.INDEX, *_UNSHARDED):
        if folder.has(file):
            step = folder.parent if folder.name == WEIGHTS_FOLDER else folder
            return step, folder, file
    if folder.has(CONFIG) and "model_type" in read_object(folder, CONFIG):
        raise _already_converted(folder)
    if isinstance(folder, LocalFolder):
        if not folder.path.exists():
            raise Refusal(
                "not_found",
                f"{folder} does not exist.",
                "Pass a step folder, such as run/step1000.",
            )
        if steps := sorted(path.name for path in folder.path.glob("step[0-9]*")):
            raise Refusal(
                "whole_run",
                f"{folder} is a whole run ({join_names(steps, 3)}).",
                f"Pass one step folder, or convert them all with: olmo-hybrid series {folder} OUT",
            )
    access = "" if isinstance(folder, LocalFolder) else ", or access to it is denied"
    raise Refusal(
        "no_weights",
        f"{folder} has no {WEIGHTS_FOLDER}/{dcp.INDEX}, {' or '.join(_UNSHARDED)}{access}.",
        "Pass a step folder whose save is complete, with its hidden files.",
    )


def _already_converted(folder: Folder) -> Refusal:
    return Refusal(
        "already_converted",
        f"{folder} is a Hugging Face model, not an OLMo-core checkpoint.",
        f"Check it with: olmo-hybrid parity SOURCE {folder}, or make a checkpoint of it with: "
        f"olmo-hybrid import {folder} OUT",
    )


def _model_names(keys: Iterable[str]) -> dict[str, str]:
    """Return the model's tensor name for each stored key that is a weight or a buffer."""
    all_keys = list(keys)
    # Most train modules save `model.NAME`. `OLMoDDPTrainModule` saves only `module.NAME.main`.
    model_keys = [key for key in all_keys if key.startswith("model.")]
    if not model_keys:
        model_keys = [key for key in all_keys if key.endswith(dcp.MAIN)]
    if model_keys:
        model_keys += [key for key in all_keys if key.startswith("model_buffer.")]
    else:
        model_keys = all_keys

    key_by_name: dict[str, str] = {}
    for key in model_keys:
        if key.startswith("optim."):
            continue
        name = _WRAPPERS.sub("", _PREFIX.sub("", key)).removesuffix(dcp.MAIN)
        name = current_tensor_name(name)
        if key_by_name.setdefault(name, key) != key:
            raise Refusal(
                "duplicate_tensor",
                f"{key_by_name[name]} and {key} both stand for {name}.",
                "Save only one of them.",
            )
    return {key: name for name, key in key_by_name.items()}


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
            f"{where} holds no state dict.",
            "Pass the file that unshard_checkpoint wrote.",
        )
    return {
        name: whole_tensor(name, archive.view(state[key]), folder, file)
        for key, name in _model_names(state).items()
    }
