"""Find the steps of a run, and select those that `--steps` and `--stage` ask for."""

import os
import re
from bisect import bisect_left
from collections.abc import Sequence

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.hub.run.lists import read_step_list
from olmo_hybrid.hub.run.steps import (
    MAX_STEPS,
    Step,
    Warn,
    candidates_for_last,
    is_finished,
    step_count_error,
    steps_in_folder,
)

_WORDS_FOR_LAST = ("last", "latest")
_STEP_RANGE = re.compile(r"(?:step)?([0-9]{1,12})(?:-(?:step)?([0-9]{1,12}))?")


def find_steps(
    run: Location, wanted: Sequence[int | str] = (), warn: Warn | None = None
) -> list[Step]:
    """Return every step of a run.

    Args:
        run: A folder of stepN folders, a list of checkpoints, or the URL of a run.
        wanted: The value of `--steps`. A remote run cannot be listed, so it has just these steps.
        warn: Given for a run that is still growing. Such a run need not exist yet, or have steps.
    """
    location = ParsedLocation(run)
    if location.is_url and not str(location).lower().endswith((".csv", ".tsv", ".txt")):
        steps = _remote_steps(os.fspath(run), wanted)
    elif _is_local_folder(run):
        steps = steps_in_folder(local_path(run))
    elif warn and not location.is_url and not local_path(run).exists():
        steps = []
    else:
        steps = read_step_list(run, warn)
    if len(steps) > MAX_STEPS or (not steps and warn is None):
        raise step_count_error(str(location), f"{len(steps):,}")
    return steps


def select_steps(
    run: Location,
    steps: list[Step],
    wanted: Sequence[int | str] = (),
    stages: Sequence[str] = (),
    config: Location | None = None,
    warn: Warn | None = None,
) -> list[Step]:
    """Return those of a run's steps that the options ask for.

    Args:
        run: Where the steps were found.
        steps: Every step of the run.
        wanted: Step numbers, ranges such as '1000-5000', and 'last', alone or joined by commas.
        stages: The value of `--stage`.
        config: The value of `--config`.
        warn: Given for a run that is still growing. Such a run need not have the wanted steps yet,
            and a step whose name is taken is reported and left out.
    """
    ranges, wants_last = _parse_wanted(wanted)
    if not steps:
        return []
    is_growing = warn is not None
    steps = _steps_of_stages(run, steps, stages)
    if ranges or wants_last:
        numbers = _numbers_in_ranges(run, steps, ranges, is_growing)
        last = _last_saved_step(run, steps, config, is_growing) if wants_last else None
        steps = [step for step in steps if step is last or step.number in numbers]
    return _with_unique_names(steps, warn)


def _is_local_folder(run: Location) -> bool:
    return not ParsedLocation(run).is_url and local_path(run).is_dir()


def _split_at_commas(items: Sequence[int | str]) -> list[str]:
    words = []
    for item in items:
        words += [word.strip() for word in str(item).split(",") if word.strip()]
    return words


def _parse_wanted(wanted: Sequence[int | str]) -> tuple[list[range], bool]:
    """Return the ranges in `--steps`, and whether it also asks for the last step."""
    ranges = []
    wants_last = False
    for word in _split_at_commas(wanted):
        if word.lower() in _WORDS_FOR_LAST:
            wants_last = True
            continue
        found = _STEP_RANGE.fullmatch(word)
        if not found:
            raise Refusal(
                "invalid_option",
                f"--steps has '{shorten(word)}'.",
                "Write steps like 1000,2000 or 1000-5000, or last.",
            )
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges, wants_last


def _remote_steps(url: str, wanted: Sequence[int | str]) -> list[Step]:
    ranges, wants_last = _parse_wanted(wanted)
    if wants_last or not ranges or any(len(numbers) != 1 for numbers in ranges):
        raise Refusal(
            "missing_option",
            "A remote run cannot be listed.",
            "Name each step with --steps, or pass a list of URLs.",
        )
    base, question_mark, query = url.partition("?")
    steps = []
    for number in dict.fromkeys(numbers.start for numbers in ranges):
        step_url = f"{base.rstrip('/')}/step{number}{question_mark}{query}"
        steps.append(Step(ParsedLocation(step_url), number))
    return steps


def _steps_of_stages(run: Location, steps: list[Step], stages: Sequence[str]) -> list[Step]:
    """Keep the steps of these stages. Any whole words name a stage: stage2, or midtraining."""
    known = list(dict.fromkeys(step.stage for step in steps if step.stage))
    chosen: set[str] = set()
    for stage in _split_at_commas(stages):
        pattern = re.escape(_spaced_words(stage))
        if stage.isdecimal():
            # A bare number must be the first number in the name, as in a column of numbers.
            pattern = "^[^0-9]*" + pattern
        matching = [name for name in known if re.search(pattern, _spaced_words(name))]
        if not matching:
            raise Refusal(
                "stage_not_found",
                f"{ParsedLocation(run)} has no stage '{shorten(stage)}'.",
                f"Choose from {join_names(known, 12)}." if known else "Leave out --stage.",
            )
        chosen.update(matching)
    if not chosen:
        return steps
    return [step for step in steps if step.stage in chosen]


def _spaced_words(text: str) -> str:
    """Turn 'Stage2-mid' into ' stage 2 mid ', in which a search finds only whole words."""
    words = re.findall(r"[a-z]+|[0-9]+", text.lower())
    return " " + " ".join(words) + " "


def _numbers_in_ranges(
    run: Location, steps: list[Step], ranges: list[range], is_growing: bool
) -> set[int]:
    """Return the step numbers that are in any range. Refuse a range that has none."""
    numbers = sorted({step.number for step in steps})
    chosen: set[int] = set()
    for span in ranges:
        in_span = numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]
        if not in_span and not is_growing:
            text = str(span.start) if len(span) == 1 else f"from {span.start} to {span.stop - 1}"
            raise Refusal(
                "step_not_found", f"{ParsedLocation(run)} has no step {text}.", "Check --steps."
            )
        chosen.update(in_span)
    return chosen


def _last_saved_step(
    run: Location, steps: list[Step], config: Location | None, is_growing: bool
) -> Step | None:
    """Return the step that `--steps last` means. In a folder, a save under way does not count."""
    newest_first = candidates_for_last(steps)
    if not newest_first:
        if is_growing:
            return None
        raise Refusal(
            "only_backup_steps",
            f"{ParsedLocation(run)} has only backups of steps.",
            "Give a number in --steps.",
        )
    if _is_local_folder(run):
        for step in newest_first:
            if is_finished(step, config):
                return step
    return newest_first[0]


def _with_unique_names(steps: list[Step], warn: Warn | None) -> list[Step]:
    # Some filesystems ignore case.
    step_of_name: dict[str, Step] = {}
    for step in steps:
        first = step_of_name.setdefault(step.name.lower(), step)
        if first is step:
            continue
        cause = f"{first.source} and {step.source} would both be {step.name}."
        if warn is None:
            raise Refusal(
                "duplicate_step",
                cause,
                "Tell them apart in a CSV file with the columns Stage,Step,Checkpoint Directory.",
            )
        warn(f"{cause} Only the first is taken.")
    return list(step_of_name.values())
