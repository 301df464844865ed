"""The entry point: the list of commands, and the process that they run in."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from olmo_hybrid.cli import convert_commands, hub_commands, parity_commands, weights_commands
from olmo_hybrid.cli.help import Command
from olmo_hybrid.cli.results import Result, guarded, refusing_usage
from olmo_hybrid.cli.terminal import Saying, say


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with refusing_usage(list(args)):
            return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Convert OLMo-core checkpoints to and from Hugging Face, and prove it layer by layer.",
    epilog="Start with `olmo-hybrid demo`. Exit status: 0 for success, 1 when a check fails, "
    "2 for bad input or a refusal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


# Each with the arguments of its examples.
_COMMANDS: dict[str, tuple[Callable[..., Result], str]] = {
    "convert": (convert_commands.convert, "run/step1000 export --parity"),
    "parity": (
        parity_commands.parity,
        "run/step1000 export --layerwise\nrun/step1000 my-port --trust-remote-code",
    ),
    "inspect": (convert_commands.inspect, "run/step1000"),
    "diff": (weights_commands.diff, "run/step1000 run/step2000"),
    "average": (weights_commands.average, "run/step1000 run/step2000 soup --weights 1,3"),
    "push": (hub_commands.push, "export my-org/my-model --license apache-2.0"),
    "series": (
        hub_commands.series,
        "run exports --steps last\nrun exports --watch --push my-org/my-model",
    ),
    "verify": (hub_commands.verify, "my-org/my-model --revision step1000"),
    "import": (convert_commands.import_model, "HuggingFaceTB/SmolLM2-135M-Instruct native"),
    "record": (parity_commands.record, "run/step1000 trace.safetensors"),
    "demo": (parity_commands.demo, "--model olmo3.5-tiny"),
}
for _name, (_command, _examples) in _COMMANDS.items():
    app.command(_name, cls=Command, epilog=_examples)(guarded(_command))


def main() -> None:
    interrupted, is_watching = False, "--watch" in sys.argv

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
    # Between products, torch's idle threads would spin on the cores that read the next weights.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        app(prog_name="olmo-hybrid")
    except SystemExit as end:
        gc.freeze()
        if interrupted:
            # An ordinary exit would wait for libraries' threads that a stalled server holds.
            sys.stdout.flush()
            os._exit(end.code if end.code in (0, 1) and is_watching else 2)
        raise
