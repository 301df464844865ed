"""Read our own JSON records, such as receipts. Each is declared as a dataclass."""

import json
from typing import TypeVar

from olmo_hybrid.checkpoint.errors import Refusal, shorten

Record = TypeVar("Record")


def parse_record(
    record_class: type[Record], document: object, where: str, next_step: str = "Restore it."
) -> Record:
    """Return a parsed JSON object as a dataclass, after checking every field's type.

    A missing field takes its default, which is how files of earlier releases stay readable. An
    unknown field is ignored.

    Args:
        record_class: The dataclass.
        document: What the JSON file holds.
        where: The file's name, for messages.
        next_step: What a user should do if the record is damaged.
    """
    # Importing pydantic takes a tenth of a second, which most conversions never need to spend.

    from pydantic import TypeAdapter, ValidationError

    try:
        # In strict mode, pydantic builds dataclasses only from JSON text.
        return TypeAdapter(record_class).validate_json(json.dumps(document), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"]) or "its top level"
        raise Refusal(
            "damaged_record",
            f"{where} is damaged at {shorten(field, 80)}: {problem['msg'].lower()}.",
            next_step,
        ) from None
