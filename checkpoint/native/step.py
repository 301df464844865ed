"""Find a native checkpoint's config and model tensors, whatever form it is stored in."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import Refusal, brief, fatal, listed
from ..formats import dcp
from ..formats.archives import Archive
from ..formats.dcp_sink import WEIGHTS_FOLDER
from ..formats.safetensors_files import SINGLE, read_safetensors
from ..formats.tensors import Shape, StoredTensor, reshaped, whole_tensor, workers_for
from ..parallel import Task, run_tasks
from ..storage.documents import parse_object, read_file, read_object
from ..storage.folders import Folder, LocalFolder
from ..storage.opening import open_folder
from ..storage.places import Location, Place
from .older_schemas import current_tensor_name
from .schema import current_model_config

CONFIG = "config.json"

_TAIL_BYTES = 256
_UNSHARDED = (SINGLE, "model.pt")
_PREFIX = re.compile(r"^model(_buffer)?\.")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b(?:_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class Checkpoint:
    """An opened native checkpoint. Tensors have the current schema's names, without `model.`."""

    step: Folder
    form: str
    experiment: dict[str, Any]
    model: dict[str, Any]
    tensors: dict[str, StoredTensor]
    listing: str
    """The file that lists the tensors."""
    tail: bytes
    """Its last bytes, which tell one save from the next even where a server does not."""
    file_sizes: dict[str, int] = field(default_factory=dict)
    index_digest: str = ""

    @property
    def weights(self) -> Folder:
        return next(iter(self.tensors.values())).folder

    @property
    def local_paths(self) -> list[Path]:
        return [f.path for f in (self.step, self.weights) if isinstance(f, LocalFolder)]

    @property
    def step_number(self) -> int | None:
        return step_number(self.step.name)

    def tokenizer_setting(self, key: str) -> Any:
        """Training scripts keep their tokenizer config in one of several places."""
        places = (("dataset", "tokenizer"), ("data_loader", "tokenizer"), ("tokenizer",))
        found = (place for place in places if setting(self.experiment, *place))
        return next((setting(self.experiment, *place, key) for place in found), None)

    def check_files(self) -> None:
        """Refuse unless every shard is whole, and every file is still of the save that was opened.

        Call it before the long work, which ties each shard to this save, and again after.
        """
        folder, tensors = self.weights, list(self.tensors.values())
        starts = {c.file: c.start for tensor in tensors for c in tensor.chunks}
        probes = (Task(partial(folder.read, file, starts[file], 1)) for file in self.file_sizes)
        run_tasks(probes, workers_for(tensors))
        for file, needed in self.file_sizes.items():
            if folder.versions[file].size < needed:
                raise folder.truncated(file, needed)
        if _tail(folder, self.listing) != self.tail:
            raise folder.changed(self.listing)

    def stamp(self) -> str | None:
        """After `check_files`: a digest that changes whenever any weight file is written.

        None where a server gives neither an ETag nor a date.
        """
        versions = [self.weights.versions[file] for file in (self.listing, *self.file_sizes)]
        digest = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
        return digest if all(version.mark for version in versions) else None

    def identity(self) -> str:
        """A digest that tells this save from others, wherever it is kept.

        It covers the model config, the index (which holds a random id of the save) and the
        values of the smallest tensors, which move at every step.
        """
        digest = hashlib.sha256(
            (json.dumps(self.model, sort_keys=True) + self.index_digest).encode()
        )
        sized = (tensor for tensor in self.tensors.values() if tensor.shape and tensor.nbytes)
        for tensor in sorted(sized, key=lambda tensor: (tensor.nbytes, tensor.name))[:8]:
            digest.update(tensor.read_all().tobytes())
        return digest.hexdigest()


def setting(config: Any, *path: str) -> Any:
    """A value from nested objects, or None."""
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def step_number(name: str) -> int | None:
    found = re.search(r"step[-_ ]?([0-9]{1,12})", name, re.IGNORECASE)
    return int(found[1]) if found else None


def open_checkpoint(source: Location, config: Location | None = None) -> Checkpoint:
    """Open a step folder, its `model_and_optim`, or an unsharded model. No weights are read."""
    step, weights, file = _find_weights(open_folder(source))
    if config is not None:
        with fatal():
            experiment = parse_object(read_file(config), str(Place(config)))
    else:
        if not step.has(CONFIG):
            raise Refusal(f"{step} has no {CONFIG}. Pass the experiment config with --config.")
        experiment = read_object(step, CONFIG)
    if "model_type" in experiment:
        raise _already_converted(step if config is None else str(Place(config)))
    if "model" not in experiment and "d_model" in experiment:
        experiment = {"model": experiment}
    with nullcontext() if config is None else fatal():
        model = current_model_config(experiment.get("model"))

    tail = _tail(weights, file)
    if file == dcp.INDEX:
        index = weights.read_whole(file, dcp.MAX_INDEX_BYTES)
        tensors, sizes = dcp.read_index(weights, index, _model_names)
        digest = hashlib.sha256(index).hexdigest()
        checkpoint = Checkpoint(
            step, "distributed checkpoint", experiment, model, tensors, file, tail, sizes, digest
        )
    else:
        checkpoint = Checkpoint(
            step, file, experiment, model, _read_unsharded(weights, file), file, tail
        )
    if not checkpoint.tensors:
        raise Refusal(f"{weights}/{file} lists no model tensors. Pass a checkpoint of a model.")
    return checkpoint


def in_shapes(
    tensors: dict[str, StoredTensor], expected: dict[str, Shape], optional: Iterable[str] = ()
) -> dict[str, StoredTensor]:
    """The tensors, flat ones in their shapes. Refuses unless they are what the config calls for."""
    tensors = tensors | {
        name: reshaped(tensor, expected[name])
        for name, tensor in tensors.items()
        if tensor.is_flat
        and name in expected
        and math.prod(tensor.shape) == math.prod(expected[name])
    }
    missing = expected.keys() - tensors.keys() - set(optional)
    unused = tensors.keys() - expected.keys()
    misshapen = [
        f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
        for name, shape in expected.items()
        if name in tensors and tensors[name].shape != shape
    ]
    kinds = {
        "missing": sorted(missing),
        "not in the config": sorted(unused),
        "wrong shape": misshapen,
    }
    lines = [f"  {kind}: {listed(map(brief, names))}" for kind, names in kinds.items() if names]
    if lines:
        raise Refusal(
            "\n".join(["The config disagrees with the stored tensors.", *lines])
            + "\nUse the config that these weights were saved with."
        )
    return tensors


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
            raise Refusal(f"{folder} does not exist. Pass a step folder, such as run/step1000.")
        if steps := sorted(path.name for path in folder.path.glob("step[0-9]*")):
            raise Refusal(
                f"{folder} is a whole run ({listed(steps, 3)}). Pass one step folder, or convert "
                f"them all with: olmo-hybrid series {folder} OUT"
            )
    access = "" if isinstance(folder, LocalFolder) else ", or access to it is denied"
    raise Refusal(
        f"{folder} has no {WEIGHTS_FOLDER}/{dcp.INDEX}, {' or '.join(_UNSHARDED)}{access}. "
        "Pass a step folder whose save is complete, with its hidden files."
    )


def _tail(folder: Folder, file: str) -> bytes:
    size = folder.size(file) or 0
    length = min(size, _TAIL_BYTES)
    return folder.read(file, size - length, length).tobytes() if length else b""


def _already_converted(place: object) -> Refusal:
    return Refusal(
        f"{place} is a Hugging Face model, not an OLMo-core checkpoint. Check it with: "
        f"olmo-hybrid parity SOURCE {place}, or make a checkpoint of it with: "
        f"olmo-hybrid import {place} OUT"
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
            raise Refusal(f"{seen[name]} and {key} both stand for {name}. Save only one of them.")
    return names


def _read_unsharded(folder: Folder, file: str) -> dict[str, StoredTensor]:
    if file.endswith(".safetensors"):
        stored = read_safetensors(folder, file)
        names = _model_names(stored)
        for key, name in names.items():
            stored[key].name = name
        return {name: stored[key] for key, name in names.items()}
    where = f"{folder}/{file}"
    archive = Archive(
        lambda at, size: folder.read(file, at, size), 0, folder.size(file) or 0, where
    )
    state = archive.contents
    if isinstance(state, dict) and isinstance(state.get("model"), dict):
        state = state["model"]
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise Refusal(f"{where} holds no state dict. Pass the file that unshard_checkpoint wrote.")
    return {
        name: whole_tensor(name, archive.view(state[key]), folder, file)
        for key, name in _model_names(state).items()
    }
