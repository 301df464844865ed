"""An OLMo-core checkpoint: its saved weights together with its config."""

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
from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.documents import parse_object
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.checkpoint.storage.opening import read_file


class BaseModelInfo(NamedTuple):
    """The preset or base model that a step takes its architecture from, if its config has none."""

    files: Folder | None
    """The folder of the base model's tokenizer and license."""
    notes: list[str]
    """The first one says where the architecture came from."""
    preset: str | None = None
    has_copied_tokenizer: bool = False
    """The step is an average, and its own `tokenizer` folder is a copy of the base model's."""


@dataclass
class Checkpoint:
    """One step of an OLMo-core run. Use `open_checkpoint` to open it."""

    saved: SavedWeights
    experiment: dict[str, Any]
    """The whole config, as it is stored."""
    model: dict[str, Any]
    """The model config, in the current schema. The classes that it names are not checked."""
    base: BaseModelInfo | None = None

    @classmethod
    def of(
        cls, saved: SavedWeights, experiment: dict[str, Any], base: BaseModelInfo | None = None
    ) -> "Checkpoint":
        """Combine weights with an experiment config, or with only a model config."""
        if "model" not in experiment and "d_model" in experiment:
            experiment = {"model": experiment}
        model = current_model_config(experiment.get("model"), any_class=True)
        return cls(saved, experiment, model, base)

    @property
    def step(self) -> Folder:
        return self.saved.step

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.saved.index.tensors

    @property
    def vocab_size(self) -> int:
        """The number of rows in the embedding matrix. Call `check_required_fields` first."""
        return self.model["vocab_size"]

    def check_required_fields(self) -> None:
        """Raise an error unless the config has the fields that every architecture needs."""
        for key in ("d_model", "vocab_size"):
            size = self.model.get(key)
            if type(size) is not int or size < 1:
                raise bad_field(f"model.{key}", size, "a positive whole number")
        if "lm_head" not in self.model:
            raise bad_field("model.lm_head", None, "an object")

    @property
    def notes(self) -> list[str]:
        base_notes = self.base.notes if self.base else []
        return self.saved.notes + base_notes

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
        """Raise an error if a shard is missing or truncated, or the step has been saved again."""
        self.saved.check_files()

    @property
    def local_paths(self) -> list[Path]:
        """The folders that it reads on this machine."""
        folders = (self.step, self.saved.weights)
        return [folder.path for folder in folders if isinstance(folder, LocalFolder)]

    @property
    def step_number(self) -> int | None:
        return step_number(self.step.name)

    def tokenizer_setting(self, key: str) -> Any:
        """Return a field of the run's tokenizer config, or None."""
        # Training scripts store that config under one of these paths.
        for path in (("dataset", "tokenizer"), ("data_loader", "tokenizer"), ("tokenizer",)):
            if tokenizer := nested_value(self.experiment, *path):
                return nested_value(tokenizer, key)
        return None

    @cached_property
    def identity(self) -> str:
        """A digest that identifies this save, wherever it is stored.

        It covers the model config, the index (which holds a random id of the save) and the
        values of the smallest tensors, which change at every step.
        """
        digest = hashlib.sha256(
            (json.dumps(self.model, sort_keys=True) + self.saved.index.digest).encode()
        )
        nonempty = (tensor for tensor in self.tensors.values() if tensor.shape and tensor.nbytes)
        for tensor in sorted(nonempty, key=lambda tensor: (tensor.nbytes, tensor.name))[:8]:
            digest.update(tensor.read_all().tobytes())
        return digest.hexdigest()


def nested_value(config: Any, *path: str) -> Any:
    """Return the value at a path of keys in nested JSON objects, or None."""
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def step_number(name: str) -> int | None:
    """Return the number in a folder name such as `step1000`, or None."""
    found = re.search(r"step[-_ ]?([0-9]{1,12})", name, re.IGNORECASE)
    return int(found[1]) if found else None


def open_checkpoint(source: Location, config: Location | None = None) -> Checkpoint:
    """Open a checkpoint. No weights are read.

    Args:
        source: A step folder, its `model_and_optim` or an unsharded model, as a path or a URL.
        config: A config file to use instead of the step's own.
    """
    saved = SavedWeights.find(source)
    if config is None:
        return Checkpoint.of(saved, saved.own_config())
    return Checkpoint.of(saved, parse_object(read_file(config), str(ParsedLocation(config))))


def require_shapes(
    tensors: dict[str, StoredTensor], expected: dict[str, Shape], optional: Iterable[str] = ()
) -> dict[str, StoredTensor]:
    """Check the tensors' names and shapes, and return the tensors with flat ones reshaped.

    Args:
        tensors: The stored tensors.
        expected: The shape of each tensor according to the config.
        optional: The expected tensors that may be missing.
    """
    tensors = dict(tensors)
    wrong_shapes = []
    for name, shape in expected.items():
        tensor = tensors.get(name)
        if tensor is None:
            continue
        if tensor.is_flat and math.prod(tensor.shape) == math.prod(shape):
            tensors[name] = reshaped(tensor, shape)
        elif tensor.shape != shape:
            wrong_shapes.append(f"{name} is {list(tensor.shape)}, not {list(shape)}")
    problems = {
        "missing": sorted(expected.keys() - tensors.keys() - set(optional)),
        "not in the config": sorted(tensors.keys() - expected.keys()),
        "wrong shape": wrong_shapes,
    }
    if any(problems.values()):
        lines = ["The config disagrees with the stored tensors."]
        for problem, names in problems.items():
            if names:
                lines.append(f"  {problem}: {join_names(map(shorten, names))}")
        raise Refusal(
            "tensor_mismatch",
            "\n".join(lines),
            "Use the config that these weights were saved with.",
        )
    return tensors
