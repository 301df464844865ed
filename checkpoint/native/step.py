"""A native checkpoint: saved weights, and the config that says what they are."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.formats.tensors import Shape, StoredTensor, reshaped
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_file
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation


class Base(NamedTuple):
    """What a step borrows from a preset or a base model, since its config has no architecture."""

    files: Folder | None
    """Where the base model's tokenizer and licence are."""
    notes: list[str]
    """The first one says where the architecture came from."""
    preset: str | None = None
    has_copied_tokenizer: bool = False
    """The step is an average, and its own `tokenizer` folder is a copy of the base model's."""


@dataclass
class Checkpoint:
    saved: SavedWeights
    experiment: dict[str, Any]
    model: dict[str, Any]
    base: Base | None = None

    @classmethod
    def of(
        cls, saved: SavedWeights, experiment: dict[str, Any], base: Base | None = None
    ) -> "Checkpoint":
        if "model" not in experiment and "d_model" in experiment:
            experiment = {"model": experiment}
        return cls(saved, experiment, current_model_config(experiment.get("model")), base)

    @property
    def step(self) -> Folder:
        return self.saved.step

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.saved.index.tensors

    @property
    def notes(self) -> list[str]:
        return self.saved.notes + (self.base.notes if self.base else [])

    @property
    def config_notes(self) -> list[str]:
        """Only the notes that say where the architecture came from."""
        return self.saved.notes + (self.base.notes[:1] if self.base else [])

    @property
    def has_base_tokenizer(self) -> bool:
        """Whether its tokenizer is only the base model's, since the run saved none."""
        if self.base is None:
            return False
        folders = (self.step / "tokenizer", self.step.parent / "tokenizer")
        has_own = any(folder.has("tokenizer.json") for folder in folders)
        return self.base.has_copied_tokenizer or not has_own

    def check_files(self) -> None:
        self.saved.check_files()

    @property
    def local_paths(self) -> list[Path]:
        return [f.path for f in (self.step, self.saved.weights) if isinstance(f, LocalFolder)]

    @property
    def step_number(self) -> int | None:
        return step_number(self.step.name)

    def tokenizer_setting(self, key: str) -> Any:
        """Training scripts keep their tokenizer config in one of several places."""
        places = (("dataset", "tokenizer"), ("data_loader", "tokenizer"), ("tokenizer",))
        found = (place for place in places if nested_value(self.experiment, *place))
        return next((nested_value(self.experiment, *place, key) for place in found), None)

    @cached_property
    def identity(self) -> str:
        """A digest that tells this save from others, wherever it is kept.

        It covers the model config, the index (which holds a random id of the save) and the
        values of the smallest tensors, which move at every step.
        """
        digest = hashlib.sha256(
            (json.dumps(self.model, sort_keys=True) + self.saved.index.digest).encode()
        )
        sized = (tensor for tensor in self.tensors.values() if tensor.shape and tensor.nbytes)
        for tensor in sorted(sized, key=lambda tensor: (tensor.nbytes, tensor.name))[:8]:
            digest.update(tensor.read_all().tobytes())
        return digest.hexdigest()


def nested_value(config: Any, *path: str) -> Any:
    """A value from nested objects, or None."""
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def step_number(name: str) -> int | None:
    found = re.search(r"step[-_ ]?([0-9]{1,12})", name, re.IGNORECASE)
    return int(found[1]) if found else None


def open_checkpoint(source: Location, config: Location | None = None) -> Checkpoint:
    """Open a step folder, its `model_and_optim`, or an unsharded model. No weights are read."""
    saved = SavedWeights.find(source)
    if config is None:
        return Checkpoint.of(saved, saved.own_config())
    return Checkpoint.of(saved, parse_object(read_file(config), str(ParsedLocation(config))))


def require_shapes(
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
    lines = [
        f"  {kind}: {join_names(map(shorten, names))}" for kind, names in kinds.items() if names
    ]
    if lines:
        raise Refusal(
            "tensor_mismatch",
            "\n".join(["The config disagrees with the stored tensors.", *lines])
            + "\nUse the config that these weights were saved with.",
        )
    return tensors
