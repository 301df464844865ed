"""The steps of a run: from a folder of them, or from a text or CSV list."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.checkpoint.native.saved import CONFIG, Saved
from olmo_hybrid.checkpoint.native.step import step_number
from olmo_hybrid.checkpoint.storage.documents import decode_text, read_file
from olmo_hybrid.checkpoint.storage.places import Location, Place, local_path

MAX_STEPS = 100_000
_MAX_LIST_BYTES = 16 << 20
# A spreadsheet's #REF! or #N/A is a broken row, which must not be passed over.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_LAST = ("last", "latest")
_TRAINERS_MARKER = ".metadata.json"
_DELIMITERS = ",;\t"
_STEP_FOLDER = re.compile(r"step([0-9]{1,12})(?:[-_+.](.+))?")
_NOT_A_STEP = re.compile(r"[-_.](tmp|hf)$")
_STAGE_COLUMNS = ("stage", "ingredient")
_LOCATION_COLUMNS = ("checkpointdirectory", "checkpoint", "directory", "path", "url", "source")


@dataclass(frozen=True)
class Step:
    source: Place
    number: int
    stage: str = ""
    variant: str = ""
    """Such as `merged`, of a folder named step20-merged."""

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.stage, f"step{self.number}", self.variant)))


def find_steps(
    run: Location,
    wanted: Sequence[int | str] = (),
    stages: Sequence[str] = (),
    *,
    config: Location | None = None,
    growing: bool = False,
) -> list[Step]:
    """`wanted` holds step numbers, ranges such as '1000-5000' and 'last', alone or with commas.

    A `growing` run need not have those steps yet, nor exist.
    """
    words = [word.strip() for item in wanted for word in str(item).split(",") if word.strip()]
    ranges = [_range(word) for word in words if word.lower() not in _LAST]
    shown, is_folder = str(Place(run)), not Place(run).is_url and local_path(run).is_dir()
    if Place(run).is_url and not shown.lower().endswith((".csv", ".tsv", ".txt")):
        steps = _remote_steps(os.fspath(run), ranges if len(ranges) == len(words) else [])
    elif is_folder:
        steps = steps_in(local_path(run))
    elif growing and not (Place(run).is_url or local_path(run).exists()):
        steps = []
    else:
        steps = list(dict.fromkeys(_listed_steps(run)))
        uses = Counter(step.name for step in steps)
        steps = [
            replace(step, variant=_variant(str(step.source))) if uses[step.name] > 1 else step
            for step in steps
        ]
    if growing and not steps:
        return []
    if not 0 < len(steps) <= MAX_STEPS:
        raise Refusal(
            f"{shown} has {len(steps):,} steps. Pass a folder of stepN folders, or a list of "
            f"1 to {MAX_STEPS:,} checkpoints; for a single one, use convert."
        )
    steps = _of_stages(steps, stages, shown)
    for span in ranges:
        if not (growing or any(step.number in span for step in steps)):
            text = str(span.start) if len(span) == 1 else f"from {span.start} to {span.stop - 1}"
            raise Refusal(f"{shown} has no step {text}. Check --steps.")
    if words:
        last = None
        if len(ranges) < len(words):
            newest_first = in_training_order(steps)[::-1]
            saved = (step for step in newest_first if not is_folder or is_finished(step, config))
            last = next(saved, newest_first[0])
        steps = [s for s in steps if s is last or any(s.number in span for span in ranges)]
    named: dict[str, Step] = {}
    for step in steps:
        if (other := named.setdefault(step.name.lower(), step)) is not step:
            raise Refusal(
                f"{other.source} and {step.source} would both be "
                f"{step.name}. "
                "Tell them apart in a CSV file with the columns Stage,Step,Checkpoint Directory."
            )
    return steps


def in_training_order(steps: list[Step]) -> list[Step]:
    """Stages go as they are listed, unless all are numbered, and steps by their numbers."""
    stages = list(dict.fromkeys(step.stage for step in steps))
    if all(found := [re.match(r"(?i)stage-?([0-9]+)", stage) for stage in stages]):
        numbers = dict(zip(stages, (int(one[1]) for one in found if one), strict=True))
        stages.sort(key=numbers.__getitem__)
    return sorted(steps, key=lambda step: (stages.index(step.stage), step.number, step.variant))


def is_finished(step: Step, config: Location | None) -> bool:
    """The index is written last of the weights. The Trainer's marker and the config follow it."""
    try:
        saved = Saved.find(step.source)
        is_trainers = (saved.step / "train").has("rank0.pt")
        needed = [CONFIG] * (config is None) + [_TRAINERS_MARKER] * is_trainers
        return all(map(saved.step.has, needed))
    except Refusal:
        return False


def steps_in(folder: Path) -> list[Step]:
    """Not a save that is under way, nor a Hugging Face model that a trainer left beside a step."""
    found = ((path, _STEP_FOLDER.fullmatch(path.name)) for path in folder.iterdir())
    steps = [
        Step(Place(os.path.abspath(path)), int(name[1]), variant=_variant(path.name))
        for path, name in found
        if name and path.is_dir() and not _NOT_A_STEP.search(path.name)
    ]
    return sorted(steps, key=lambda step: (step.number, step.variant))


def _variant(source: str) -> str:
    found = _STEP_FOLDER.fullmatch(source.rstrip("/").rpartition("/")[2])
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
                f"{shown} has no stage '{brief(stage)}'. "
                + (f"Choose from {listed(known, 12)}." if known else "Leave out --stage.")
            )
        kept.update(found)
    return [step for step in steps if not kept or step.stage in kept]


def _range(word: str) -> range:
    found = re.fullmatch(r"(?:step)?([0-9]{1,12})(?:-(?:step)?([0-9]{1,12}))?", word.strip())
    if not found:
        raise Refusal(
            f"--steps has '{brief(word)}'. Write steps like 1000,2000 or 1000-5000, or last."
        )
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _remote_steps(url: str, ranges: list[range]) -> list[Step]:
    if not ranges or any(len(span) != 1 for span in ranges):
        raise Refusal(
            "A remote run cannot be listed. Name each step with --steps, or pass a list of URLs."
        )
    base, mark, query = url.partition("?")
    return [
        Step(Place(f"{base.rstrip('/')}/step{span.start}{mark}{query}"), span.start)
        for span in dict.fromkeys(ranges)
    ]


def _listed_steps(location: Location) -> Iterator[Step]:
    shown = str(Place(location))
    text = decode_text(read_file(location, _MAX_LIST_BYTES), shown)
    try:
        rows = list(_rows(text))
    except csv.Error as error:
        raise Refusal(f"{shown} is not a readable list: {brief(error)}. Save it as CSV.") from None
    for line, row in rows:
        where, source = f"Line {line} of {shown}", row["source"]
        if not source:
            raise Refusal(f"{where} names no checkpoint. Fill it in, or remove the row.")
        in_path = next(
            (
                n
                for n in map(step_number, reversed(re.split(r"[/\\]", str(Place(source)))))
                if n is not None
            ),
            None,
        )
        number = _step_cell(row["step"], in_path, where) if row.get("step") else in_path
        if number is None:
            raise Refusal(
                f"{where} has no step number: '{brief(str(Place(source)), 80)}'. "
                "List stepN folders, or use the columns Stage,Step,Checkpoint Directory."
            )
        stage = "-".join(filter(None, (_stage(row, column, where) for column in _STAGE_COLUMNS)))
        yield Step(Place(_resolved(source, location, where)), number, stage)


def _stage(row: dict[str, str], column: str, where: str) -> str:
    stage = _plain(cell := row.get(column, ""))
    if not stage and re.search(r"\w", cell):
        raise Refusal(f"{where} has the {column} '{brief(cell, 40)}'. Name it in Latin letters.")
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
        for cells in reader:
            header = _labels(cells)
            if column := next((name for name in _LOCATION_COLUMNS if name in header), None):
                for cells in reader:
                    if (
                        "".join(cells).strip()
                        and not _COMMENT.match(cells[0])
                        and _labels(cells) != header
                    ):
                        row = dict(zip(header, map(str.strip, cells), strict=False))
                        yield reader.line_num, row | {"source": row.get(column, "")}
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
    raise Refusal(f"{where} has the step '{brief(cell, 40)}'. Write it as a whole number.")


def _resolved(source: str, location: Location, where: str) -> str:
    if Place(source).is_url:
        return source
    if Place(location).is_url:
        raise Refusal(f"{where} is a local path, in a remote list. List full URLs.")
    # A relative path starts beside the list, or failing that in the current directory.
    path = local_path(source)
    beside = local_path(location).parent / path
    return os.path.abspath(path if os.path.exists(path) and not os.path.exists(beside) else beside)
