"""Render a chat template from standard input, as transformers would, in a process of its own.

Jinja's sandbox keeps a template from reaching Python, but not from using all time and memory.
"""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 256 << 20
MAX_CHARACTERS = 1 << 20


class GenerationTag(Extension):
    """`{% generation %}` only marks the assistant's text, so its body is rendered as usual."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def main() -> None:
    request = json.load(sys.stdin)
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    jinja.filters["tojson"] = json.dumps
    jinja.globals.update(
        raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    try:
        text = jinja.from_string(request["template"]).render(request["variables"])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    json.dump(text[-MAX_CHARACTERS:], sys.stdout)


if __name__ == "__main__":
    main()
