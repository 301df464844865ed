"""The steps of a run: from a folder of them, or from a text or CSV list."""

import csv
import io
import os
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, join_names, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import SavedWeights
from olmo_hybrid.checkpoint.native.step import step_number
from olmo_hybrid.checkpoint.storage.documents import decode_text, read_file
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path

MAX_STEPS = 100_000
_MAX_LIST_BYTES = 16 << 20
# A spreadsheet's #REF! or #N/A is a broken row, which must not be passed over.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_LAST = ("last", "latest")
_TRAINERS_MARKER = ".metadata.json"
_DELIMITERS = ",;\t"
_STEP_FOLDER = re.compile(r"step([0-9]{1,12})(?:[-_+.](.+))?")
_NOT_A_STEP = re.compile(r"[-_.](tmp|hf)$")
# What people and tools add to the name of a copy, as in step200.bak, step200_old2 or step200.1.
_BACKUP_WORDS = re.compile(
    r"^[0-9._-]+$|(?<![a-z])(ba?c?k(u?p)?|backups|copy|copied|cp|dup(licate)?|old(er)?|orig(inal)?"
    r"|prev(ious)?|saved?|te?mp|bad|broken|corrupt(ed)?|partial|incomplete)(?![a-z])",
    re.IGNORECASE,
)
_STAGE_COLUMNS = ("stage", "ingredient")
_LOCATION_COLUMNS = ("checkpointdirectory", "checkpoint", "directory", "path", "url", "source")


@dataclass(frozen=True)
class Step:
    source: ParsedLocation
    number: int
    stage: str = ""
    variant: str = ""
    """Such as `merged`, of a folder named step20-merged."""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.stage, f"step{self.number}", self.variant)))


Warn = Callable[[str], None]


def find_steps(
    run: Location, wanted: Sequence[int | str] = (), warn: Warn | None = None
) -> list[Step]:
    """Return every step of a run. A remote run cannot be listed, so it has those in `wanted`.

    `warn` is given for a run that is still growing. That need not have steps yet, nor exist, and
    a last line that may be half-written is reported to `warn` and left out.
    """
    shown = str(ParsedLocation(run))
    if ParsedLocation(run).is_url and not shown.lower().endswith((".csv", ".tsv", ".txt")):
        ranges, wants_last = _parse_wanted(wanted)
        steps = _remote_steps(os.fspath(run), [] if wants_last else ranges)
    elif _is_folder(run):
        steps = steps_in(local_path(run))
    elif warn and not (ParsedLocation(run).is_url or local_path(run).exists()):
        steps = []
    else:
        steps = list(dict.fromkeys(_listed_steps(run, warn)))
        uses = Counter(step.name for step in steps)
        steps = [
            replace(step, variant=_variant(str(step.source))) if uses[step.name] > 1 else step
            for step in steps
        ]
    if len(steps) > MAX_STEPS or not (steps or warn):
        raise _wrong_count(shown, f"{len(steps):,}")
    return steps


def select_steps(
    run: Location,
    steps: list[Step],
    wanted: Sequence[int | str] = (),
    stages: Sequence[str] = (),
    config: Location | None = None,
    warn: Warn | None = None,
) -> list[Step]:
    """Return those of a run's steps that `--steps` and `--stage` ask for.

    `wanted` holds step numbers, ranges such as '1000-5000' and 'last', alone or with commas.
    With `warn`, the run need not have those yet, and a step whose name is taken is left out.
    """
    shown = str(ParsedLocation(run))
    ranges, wants_last = _parse_wanted(wanted)
    if not steps:
        return []
    steps = _of_stages(steps, stages, shown)
    numbers = sorted({step.number for step in steps})
    wanted_numbers: set[int] = set()
    for span in ranges:
        in_span = numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]
        if not (in_span or warn):
            text = str(span.start) if len(span) == 1 else f"from {span.start} to {span.stop - 1}"
            raise Refusal(f"{shown} has no step {text}. Check --steps.")
        wanted_numbers.update(in_span)
    if ranges or wants_last:
        last = None
        if wants_last:
            newest_first = candidates_for_last(steps)
            if not (newest_first or warn):
                raise Refusal(f"{shown} has only backups of steps. Give a number in --steps.")
            is_folder = _is_folder(run)
            saved = (step for step in newest_first if not is_folder or is_finished(step, config))
            last = next(saved, newest_first[0] if newest_first else None)
        steps = [step for step in steps if step is last or step.number in wanted_numbers]
    named: dict[str, Step] = {}
    for step in steps:
        other = named.setdefault(step.name.lower(), step)
        if other is not step:
            clash = f"{other.source} and {step.source} would both be {step.name}."
            if not warn:
                raise Refusal(
                    f"{clash} Tell them apart in a CSV file with the columns "
                    "Stage,Step,Checkpoint Directory."
                )
            warn(f"{clash} Only the first is taken.")
    return list(named.values())


def _is_folder(run: Location) -> bool:
    return not ParsedLocation(run).is_url and local_path(run).is_dir()


def _wrong_count(shown: str, count: str) -> Refusal:
    return Refusal(
        f"{shown} has {count} steps. Pass a folder of stepN folders, or a list of "
        f"1 to {MAX_STEPS:,} checkpoints; for a single one, use convert."
    )


def _parse_wanted(wanted: Sequence[int | str]) -> tuple[list[range], bool]:
    """Return the ranges in `--steps`, and whether it also asks for the last step."""
    words = [word.strip() for item in wanted for word in str(item).split(",") if word.strip()]
    ranges = [_range(word) for word in words if word.lower() not in _LAST]
    return ranges, len(ranges) < len(words)


def stage_number(stage: str) -> int | None:
    """Return the 2 of stage2-midtraining, or None for a stage without a number."""
    found = re.match(r"(?i)stage-?([0-9]+)", stage)
    return int(found[1]) if found else None


def in_training_order(steps: list[Step]) -> list[Step]:
    """Stages go as they are listed, unless all are numbered, and steps by their numbers.

    A step comes after its variants.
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
    plain = {(step.stage, step.number) for step in steps if not step.variant}
    candidates = []
    for step in reversed(in_training_order(steps)):
        has_original = step.variant and (step.stage, step.number) in plain
        if not (has_original or _BACKUP_WORDS.search(_variant(str(step.source)))):
            candidates.append(step)
    return candidates


def number_in_path(source: ParsedLocation) -> int | None:
    """Return the step number in the last part of the path that has one."""
    for part in reversed(re.split(r"[/\\]", str(source))):
        if (number := step_number(part)) is not None:
            return number
    return None


def is_finished(step: Step, config: Location | None) -> bool:
    """The index is written last of the weights. The Trainer's marker and the config follow it."""
    try:
        saved = SavedWeights.find(step.source)
        is_trainers = (saved.step / "train").has("rank0.pt")
        if is_trainers and not saved.step.has(_TRAINERS_MARKER):
            return False
        return config is not None or saved.has_config()
    except Refusal:
        return False


def steps_in(folder: Path) -> list[Step]:
    """Not a save that is under way, nor a Hugging Face model that a trainer left beside a step."""
    found = ((path, _STEP_FOLDER.fullmatch(path.name)) for path in folder.iterdir())
    steps = [
        Step(ParsedLocation(os.path.abspath(path)), int(name[1]), variant=_variant(path.name))
        for path, name in found
        if name and path.is_dir() and not _NOT_A_STEP.search(path.name)
    ]
    # Of step100 and step0100, the usual spelling comes first.
    return sorted(
        steps, key=lambda step: (step.number, step.variant, len(str(step.source)), str(step.source))
    )


def _variant(source: str) -> str:
    folder = source.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
    found = _STEP_FOLDER.fullmatch(folder.rpartition("/")[2])
    return _plain(found[2] or "") if found else ""


def _of_stages(steps: list[Step], stages: Sequence[str], shown: str) -> list[Step]:
    """A stage is named by any whole words of it: stage2, midtraining or ingredient1."""

    def words(text: str) -> str:
        return f" {' '.join(re.findall(r'[a-z]+|[0-9]+', text.lower()))} "

    kept: set[str] = set()
    known = list(dict.fromkeys(step.stage for step in steps if step.stage))
    for stage in (word for item in stages for word in item.split(",") if word.strip()):
        # A bare number is the first one in the name, as in a column of numbers.
        pattern = ("^[^0-9]*" if stage.strip().isdecimal() else "") + re.escape(words(stage))
        if not (found := [name for name in known if re.search(pattern, words(name))]):
            raise Refusal(
                f"{shown} has no stage '{shorten(stage)}'. "
                + (f"Choose from {join_names(known, 12)}." if known else "Leave out --stage.")
            )
        kept.update(found)
    return [step for step in steps if not kept or step.stage in kept]


def _range(word: str) -> range:
    found = re.fullmatch(r"(?:step)?([0-9]{1,12})(?:-(?:step)?([0-9]{1,12}))?", word.strip())
    if not found:
        raise Refusal(
            f"--steps has '{shorten(word)}'. Write steps like 1000,2000 or 1000-5000, or last."
        )
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _remote_steps(url: str, ranges: list[range]) -> list[Step]:
    if not ranges or any(len(span) != 1 for span in ranges):
        raise Refusal(
            "A remote run cannot be listed. Name each step with --steps, or pass a list of URLs."
        )
    base, mark, query = url.partition("?")
    return [
        Step(ParsedLocation(f"{base.rstrip('/')}/step{span.start}{mark}{query}"), span.start)
        for span in dict.fromkeys(ranges)
    ]


def _listed_steps(location: Location, warn: Warn | None) -> Iterator[Step]:
    shown = str(ParsedLocation(location))
    text = decode_text(read_file(location, _MAX_LIST_BYTES), shown)
    try:
        rows = list(islice(_rows(text), MAX_STEPS + 1))
    except csv.Error as error:
        raise Refusal(
            f"{shown} is not a readable list: {shorten(error)}. Save it as CSV."
        ) from None
    if len(rows) > MAX_STEPS:
        raise _wrong_count(shown, f"more than {MAX_STEPS:,}")
    unended_line = text.count("\n") + 1
    for line, row in rows:
        where = f"Line {line} of {shown}"
        if warn and line == unended_line and _may_be_cut(row, location):
            warn(f"{where} may be half-written. It is taken once a line break ends it.")
        else:
            yield _listed_step(row, location, where)


def _listed_step(row: dict[str, str], location: Location, where: str) -> Step:
    source = row["source"]
    if not source:
        raise Refusal(f"{where} names no checkpoint. Fill it in, or remove the row.")
    in_path = number_in_path(ParsedLocation(source))
    number = _step_cell(row["step"], in_path, where) if row.get("step") else in_path
    if number is None:
        raise Refusal(
            f"{where} has no step number: '{shorten(str(ParsedLocation(source)), 80)}'. "
            "List stepN folders, or use the columns Stage,Step,Checkpoint Directory."
        )
    stage = "-".join(filter(None, (_stage(row, column, where) for column in _STAGE_COLUMNS)))
    return Step(ParsedLocation(_resolved(source, location, where)), number, stage)


def _may_be_cut(row: dict[str, str], location: Location) -> bool:
    """Whether more text could make this row another step, as it makes step20 step2000."""
    try:
        step = _listed_step(row, location, "")
    except Refusal:
        return True
    source, in_path = step.source, number_in_path(step.source)
    if step.number != in_path and str(step.number).startswith(str(in_path)):
        return True
    columns = list(row)
    path_column = next(name for name in _LOCATION_COLUMNS if name in row)
    if {"step", *_STAGE_COLUMNS} & set(columns[columns.index(path_column) :]):
        return True
    if row["source"].endswith("/") and in_path is not None:
        return False
    if source.is_url:
        return True
    path = Path(source)
    if not os.path.exists(path):
        return True
    return any(name.startswith(path.name) and name != path.name for name in os.listdir(path.parent))


def _stage(row: dict[str, str], column: str, where: str) -> str:
    stage = _plain(cell := row.get(column, ""))
    if not stage and re.search(r"\w", cell):
        raise Refusal(f"{where} has the {column} '{shorten(cell, 40)}'. Name it in Latin letters.")
    return column + stage if stage.isdecimal() else stage


def _plain(text: str) -> str:
    """As it can stand in the name of a folder and of a branch."""
    latin = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"\w+(?:\.\w+)*", latin))[:60].rstrip(".-")


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows under a header, wherever that is and whatever separates it; else a source a line."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        # A list without a header that is longer than this is refused anyway.
        for cells in islice(filter(None, reader), MAX_STEPS):
            header = _labels(cells)
            if column := next((name for name in _LOCATION_COLUMNS if name in header), None):
                naming_columns = [n for n in (column, "step", *_STAGE_COLUMNS) if n in header]
                for cells in reader:
                    if (
                        "".join(cells).strip()
                        and not _COMMENT.match(cells[0])
                        and _labels(cells) != header
                    ):
                        row = dict(zip(header, map(str.strip, cells), strict=False))
                        for name in naming_columns:
                            row.setdefault(name, "")
                        yield reader.line_num, row | {"source": row[column]}
                return
    for line, words in enumerate(text.splitlines(), 1):
        source = words.strip().strip(_DELIMITERS).strip().strip('"')
        if source and not _COMMENT.match(source):
            yield line, {"source": source}


def _labels(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]


def _step_cell(cell: str, in_path: int | None, where: str) -> int:
    digits = re.sub(r"(?i)^step\s*|[.,]0{1,2}$", "", cell)
    if re.fullmatch(r"[0-9]{1,3}([,.\s'_][0-9]{3}){1,3}|[0-9]{1,12}", digits):
        return int(re.sub(r"\D", "", digits))
    # Spreadsheets round long numbers to this form, so only the path can say what it was.
    if in_path is not None and re.fullmatch(r"[0-9][.,]?[0-9]*[eE]\+?[0-9]{1,2}", cell):
        return in_path
    raise Refusal(f"{where} has the step '{shorten(cell, 40)}'. Write it as a whole number.")


def _resolved(source: str, location: Location, where: str) -> str:
    if ParsedLocation(source).is_url:
        return source
    if ParsedLocation(location).is_url:
        raise Refusal(f"{where} is a local path, in a remote list. List full URLs.")
    # A relative path starts beside the list, or failing that in the current directory.
    path = local_path(source)
    beside = local_path(location).parent / path
    return os.path.abspath(path if os.path.exists(path) and not os.path.exists(beside) else beside)
