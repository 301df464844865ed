"""The entry point: the list of commands, and how errors become exit codes."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.storage.places import redacted

from . import convert_commands, diff_command, hub_commands, parity_commands
from .terminal import Saying, say

_INTERRUPTED = "Interrupted. Nothing half-written was left; run the command again."


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error quotes the words that were not understood.
            if isinstance(message := getattr(error, "message", None), str):
                error.message = redacted(message)  # type: ignore[attr-defined]
            raise


app = typer.Typer(
    cls=_Commands,
    help="Convert OLMo-core checkpoints to and from Hugging Face, and prove it layer by layer.",
    epilog="Exit status: 0 for success, 1 when parity fails, 2 for bad input or a refusal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            return command(*args, **kwargs)
        except (typer.Exit, BrokenPipeError):
            raise
        except Refusal as refusal:
            message = str(refusal)
        except KeyboardInterrupt:
            message = _INTERRUPTED
        except MemoryError:
            message = "There is not enough memory to finish. Free some and run again."
        except Exception as error:
            if os.environ.get("OLMO_HYBRID_DEBUG"):
                raise
            # Python's own exit status would be 1, which means that parity failed.
            message = (
                f"Unexpected {type(error).__name__}: {brief(error)}. "
                "Set OLMO_HYBRID_DEBUG=1 to see where."
            )
        say(message, label="Error:", style="red", error=True)
        raise typer.Exit(2)

    return run


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"olmo-hybrid {version('olmo-hybrid')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    # OLMo-core warns of every optional GPU library that is absent.
    logging.getLogger("olmo_core").setLevel(logging.ERROR)
    ours = logging.getLogger("olmo_hybrid")
    ours.handlers, ours.propagate = [Saying()], False


_COMMANDS: dict[str, Callable[..., None]] = {
    "convert": convert_commands.convert,
    "parity": parity_commands.parity,
    "inspect": convert_commands.inspect,
    "diff": diff_command.diff,
    "push": hub_commands.push,
    "series": hub_commands.series,
    "import": convert_commands.import_model,
    "record": parity_commands.record,
    "demo": parity_commands.demo,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_guarded(_command))


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # Schedulers stop jobs with SIGTERM; clean up as after Ctrl-C.
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch and transformers makes millions of lasting objects. Walking them again and
    # again, and once more at exit, costs over a second.
    gc.set_threshold(200_000)
    try:
        app(prog_name="olmo-hybrid")
    finally:
        gc.freeze()
        if interrupted:
            # An ordinary exit would wait for libraries' threads that a stalled server holds.
            sys.stdout.flush()
            os._exit(2)
