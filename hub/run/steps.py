"""A step of a training run: its name, its position in training, and whether it is fully saved."""

import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.native.step import step_number
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation

MAX_STEPS = 100_000

_TRAINER_MARKER = ".metadata.json"
_STEP_FOLDER = re.compile(r"step([0-9]{1,12})(?:[-_+.](.+))?")
# A save that is under way, or a Hugging Face model that a trainer left beside a step.
_NOT_A_STEP = re.compile(r"[-_.](tmp|hf)$")
# What people and tools add to the name of a copy, as in step200.bak, step200_old2 or step200.1.
_BACKUP_WORDS = re.compile(
    r"^[0-9._-]+$|(?<![a-z])(ba?c?k(u?p)?|backups|copy|copied|cp|dup(licate)?|old(er)?|orig(inal)?"
    r"|prev(ious)?|saved?|te?mp|bad|broken|corrupt(ed)?|partial|incomplete)(?![a-z])",
    re.IGNORECASE,
)
_MAX_NAME_LENGTH = 60

Warn = Callable[[str], None]
"""Reports a problem that does not stop a watch."""


@dataclass(frozen=True)
class Step:
    """One checkpoint of a run."""

    source: ParsedLocation
    number: int
    stage: str = ""
    """The stage of training, such as `stage2`, if a list of steps gives it."""
    variant: str = ""
    """The end of the folder's name, such as `merged` for step20-merged."""

    @property
    def name(self) -> str:
        """The name of the step's export and, by default, of its branch."""
        parts = [self.stage, f"step{self.number}", self.variant]
        return "-".join(part for part in parts if part)


def steps_in_folder(folder: Path) -> list[Step]:
    """Return a step for each stepN folder in `folder`, by number."""
    steps = []
    for path in folder.iterdir():
        found = _STEP_FOLDER.fullmatch(path.name)
        if found and path.is_dir() and not _NOT_A_STEP.search(path.name):
            source = ParsedLocation(os.path.abspath(path))
            steps.append(Step(source, int(found[1]), variant=variant_in_path(path.name)))
    # Of step100 and step0100, the usual spelling comes first.
    return sorted(
        steps, key=lambda step: (step.number, step.variant, len(str(step.source)), str(step.source))
    )


def is_finished(step: Step, config: Location | None) -> bool:
    """Return whether a step is fully saved.

    OLMo-core writes the index after the weights, and then the Trainer's marker and the config.

    Args:
        step: The step.
        config: The value of `--config`. With it, the step needs no config of its own.
    """
    try:
        saved = SavedWeights.find(step.source)
        is_from_trainer = (saved.step / "train").has("rank0.pt")
        if is_from_trainer and not saved.step.has(_TRAINER_MARKER):
            return False
        return config is not None or saved.has_config()
    except Refusal:
        return False


def in_training_order(steps: list[Step]) -> list[Step]:
    """Sort steps by stage, then by number. A step comes after its variants.

    Stages are sorted by their numbers if all have one. Otherwise they stay as they are listed.
    """
    stages = list(dict.fromkeys(step.stage for step in steps))
    if all(stage_number(stage) is not None for stage in stages):
        stages.sort(key=lambda stage: stage_number(stage) or 0)
    position = {stage: index for index, stage in enumerate(stages)}
    return sorted(
        steps, key=lambda step: (position[step.stage], step.number, not step.variant, step.variant)
    )


def candidates_for_last(steps: list[Step]) -> list[Step]:
    """Return the steps that may count as a run's last, newest first.

    A backup may not. A copy can have any name, so neither may step200-x if there is a step200.
    """
    without_variant = {(step.stage, step.number) for step in steps if not step.variant}
    candidates = []
    for step in reversed(in_training_order(steps)):
        if step.variant and (step.stage, step.number) in without_variant:
            continue
        if not _BACKUP_WORDS.search(variant_in_path(str(step.source))):
            candidates.append(step)
    return candidates


def last_step(steps: list[Step]) -> Step | None:
    """Return the newest step that is not a backup, or None if there is none."""
    candidates = candidates_for_last(steps)
    return candidates[0] if candidates else None


def stage_number(stage: str) -> int | None:
    """Return the 2 of stage2-midtraining, or None for a stage without a number."""
    found = re.match(r"(?i)stage-?([0-9]+)", stage)
    return int(found[1]) if found else None


def number_in_path(source: ParsedLocation) -> int | None:
    """Return the step number in the last part of the path that has one."""
    for part in reversed(re.split(r"[/\\]", str(source))):
        number = step_number(part)
        if number is not None:
            return number
    return None


def variant_in_path(source: str) -> str:
    """Return the `merged` of run/step20-merged, or an empty string for a plain step."""
    folder = source.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
    found = _STEP_FOLDER.fullmatch(folder.rpartition("/")[2])
    if found is None or found[2] is None:
        return ""
    return slugify(found[2])


def slugify(text: str) -> str:
    """Return text in a form that can be part of the name of a folder and of a branch."""
    latin = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    words = re.findall(r"\w+(?:\.\w+)*", latin)
    return "-".join(words)[:_MAX_NAME_LENGTH].rstrip(".-")


def step_count_error(run: str, count: str) -> Refusal:
    """Return the error for a run with no steps or too many. `count` is the number, in words."""
    return Refusal(
        "wrong_step_count",
        f"{run} has {count} steps.",
        f"Pass a folder of stepN folders, or a list of 1 to {MAX_STEPS:,} checkpoints. "
        "For a single checkpoint, use convert.",
    )
