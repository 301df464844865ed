"""Read a list of steps: a text file with a checkpoint on each line, or a table with a header."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.documents import decode_text
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.hub.run.steps import (
    MAX_STEPS,
    Step,
    Warn,
    number_in_path,
    slugify,
    step_count_error,
    variant_in_path,
)

_MAX_LIST_BYTES = 16 << 20
# A spreadsheet's #REF! or #N/A is not a comment. It is a broken row, which must be reported.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_DELIMITERS = ",;\t"
_STAGE_COLUMNS = ("stage", "ingredient")
_LOCATION_COLUMNS = ("checkpointdirectory", "checkpoint", "directory", "path", "url", "source")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,3}([,.\s'_][0-9]{3}){1,3}|[0-9]{1,12}")
_SCIENTIFIC_NUMBER = re.compile(r"[0-9][.,]?[0-9]*[eE]\+?[0-9]{1,2}")

Row = dict[str, str]
"""A row's cells by column name. The checkpoint's path or URL is also under `source`."""


def read_step_list(location: Location, warn: Warn | None) -> list[Step]:
    """Return the steps in a list, in its order and without repeats.

    Args:
        location: The list's path or URL.
        warn: Given for a list that is still growing. A last line that may be half-written is then
            reported and left out.
    """
    list_name = str(ParsedLocation(location))
    text = decode_text(read_file(location, _MAX_LIST_BYTES), list_name)
    try:
        rows = list(islice(_read_rows(text), MAX_STEPS + 1))
    except csv.Error as error:
        raise Refusal(
            "invalid_step_list",
            f"{list_name} is not a readable list: {shorten(error)}.",
            "Save it as CSV.",
        ) from None
    if len(rows) > MAX_STEPS:
        raise step_count_error(list_name, f"more than {MAX_STEPS:,}")

    line_without_break = text.count("\n") + 1
    steps = []
    for line_number, row in rows:
        where = f"Line {line_number} of {list_name}"
        if warn and line_number == line_without_break and _may_be_half_written(row, location):
            warn(f"{where} may be half-written. It is taken once a line break ends it.")
        else:
            steps.append(_step_of_row(row, location, where))
    return _with_variants_where_needed(list(dict.fromkeys(steps)))


def _with_variants_where_needed(steps: list[Step]) -> list[Step]:
    """Tell apart steps of the same name, such as step20 and step20-merged, by their folders."""
    counts = Counter(step.name for step in steps)
    renamed = []
    for step in steps:
        if counts[step.name] > 1:
            renamed.append(replace(step, variant=variant_in_path(str(step.source))))
        else:
            renamed.append(step)
    return renamed


def _read_rows(text: str) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line number. A header may be on any line, with any delimiter."""
    for delimiter in _DELIMITERS:
        stream = io.StringIO(text, newline=None)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        header = _find_header(reader)
        if header is None:
            continue
        for cells in reader:
            is_blank = not "".join(cells).strip()
            if is_blank or _COMMENT.match(cells[0]) or _column_names(cells) == header:
                continue
            yield reader.line_num, _row_of_cells(header, cells)
        return

    for line_number, line in enumerate(text.splitlines(), 1):
        source = line.strip().strip(_DELIMITERS).strip().strip('"')
        if source and not _COMMENT.match(source):
            yield line_number, {"source": source}


def _find_header(reader: Iterator[list[str]]) -> list[str] | None:
    """Read up to the first row that names a column of checkpoints, and return its column names."""
    # A list without a header that is longer than this is refused anyway.
    for cells in islice(filter(None, reader), MAX_STEPS):
        header = _column_names(cells)
        if any(name in header for name in _LOCATION_COLUMNS):
            return header
    return None


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]


def _row_of_cells(header: list[str], cells: list[str]) -> Row:
    row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
    location_column = next(name for name in _LOCATION_COLUMNS if name in header)
    # A short row still gets every column that makes up a step.
    for name in (location_column, "step", *_STAGE_COLUMNS):
        if name in header:
            row.setdefault(name, "")
    row["source"] = row[location_column]
    return row


def _step_of_row(row: Row, list_location: Location, where: str) -> Step:
    source = row["source"]
    if not source:
        raise Refusal(
            "invalid_step_list", f"{where} names no checkpoint.", "Fill it in, or remove the row."
        )
    number = number_in_path(ParsedLocation(source))
    if row.get("step"):
        number = _number_in_cell(row["step"], number, where)
    if number is None:
        raise Refusal(
            "invalid_step_list",
            f"{where} has no step number: '{shorten(str(ParsedLocation(source)), 80)}'.",
            "List stepN folders, or use the columns Stage,Step,Checkpoint Directory.",
        )
    stage_parts = [_stage_in_column(row, column, where) for column in _STAGE_COLUMNS]
    stage = "-".join(part for part in stage_parts if part)
    return Step(ParsedLocation(_resolve_source(source, list_location, where)), number, stage)


def _number_in_cell(cell: str, path_number: int | None, where: str) -> int:
    """Return the step number in a cell, such as `step1000`, `1,000` or `1000.0`."""
    digits = re.sub(r"(?i)^step\s*|[.,]0{1,2}$", "", cell)
    if _WHOLE_NUMBER.fullmatch(digits):
        return int(re.sub(r"\D", "", digits))
    # Spreadsheets round long numbers to a form like 1.2E+06, so only the path has the true one.
    if path_number is not None and _SCIENTIFIC_NUMBER.fullmatch(cell):
        return path_number
    raise Refusal(
        "invalid_step_list",
        f"{where} has the step '{shorten(cell, 40)}'.",
        "Write it as a whole number.",
    )


def _stage_in_column(row: Row, column: str, where: str) -> str:
    """Return a cell as part of a step's name. A bare 2 in the stage column becomes `stage2`."""
    cell = row.get(column, "")
    stage = slugify(cell)
    if not stage and re.search(r"\w", cell):
        raise Refusal(
            "invalid_step_list",
            f"{where} has the {column} '{shorten(cell, 40)}'.",
            "Name it in Latin letters.",
        )
    return column + stage if stage.isdecimal() else stage


def _resolve_source(source: str, list_location: Location, where: str) -> str:
    """Return a URL as it is, and a path as an absolute one."""
    if ParsedLocation(source).is_url:
        return source
    if ParsedLocation(list_location).is_url:
        raise Refusal(
            "invalid_step_list", f"{where} is a local path, in a remote list.", "List full URLs."
        )
    # A relative path starts beside the list, or failing that in the current directory.
    path = local_path(source)
    beside_list = local_path(list_location).parent / path
    if os.path.exists(path) and not os.path.exists(beside_list):
        return os.path.abspath(path)
    return os.path.abspath(beside_list)


def _may_be_half_written(row: Row, list_location: Location) -> bool:
    """Return whether more text could make this row another step, as step20 becomes step2000."""
    try:
        step = _step_of_row(row, list_location, "")
    except Refusal:
        return True
    path_number = number_in_path(step.source)
    if step.number != path_number and str(step.number).startswith(str(path_number)):
        return True

    # A step or a stage that comes after the path may be cut short without any sign.
    columns = list(row)
    location_column = next(name for name in _LOCATION_COLUMNS if name in row)
    later_columns = columns[columns.index(location_column) :]
    if any(name in later_columns for name in ("step", *_STAGE_COLUMNS)):
        return True

    if row["source"].endswith("/") and path_number is not None:
        return False
    if step.source.is_url:
        return True
    path = Path(step.source)
    if not os.path.exists(path):
        return True
    return any(name.startswith(path.name) and name != path.name for name in os.listdir(path.parent))
