"""The entry point: the list of commands, and the setup of the process that they run in."""

import gc
import logging
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from olmo_hybrid.cli.results import reporting_startup_errors, with_result_handling
from olmo_hybrid.cli.terminal import TerminalLogHandler, echo


class Command(NamedTuple):
    """Where to find a command, and what `--help` says about it."""

    function: str
    """`module.function`, inside this package."""
    summary: str
    examples: list[str]


COMMANDS = {
    "convert": Command(
        "convert_commands.convert",
        "Convert an OLMo-core checkpoint to a Hugging Face model.",
        ["run/step1000 export --parity"],
    ),
    "parity": Command(
        "parity_commands.parity",
        "Check that a model computes the same as its source.",
        ["run/step1000 export --layerwise", "run/step1000 my-port --trust-remote-code"],
    ),
    "inspect": Command(
        "convert_commands.inspect",
        "Show what a checkpoint is, and whether it converts.",
        ["run/step1000"],
    ),
    "diff": Command(
        "convert_commands.diff",
        "Show what changed between two models. Exits with 1 if anything did.",
        ["run/step1000 run/step2000"],
    ),
    "average": Command(
        "convert_commands.average",
        "Average OLMo-core checkpoints into a new one.",
        ["run/step1000 run/step2000 soup --weights 1,3"],
    ),
    "push": Command(
        "hub_commands.push",
        "Upload a verified export to the Hugging Face Hub.",
        ["export my-org/my-model --license apache-2.0"],
    ),
    "series": Command(
        "hub_commands.series",
        "Convert, check and push many steps of a run. A rerun skips what is finished.",
        ["run exports --steps last", "run exports --watch --push my-org/my-model"],
    ),
    "verify": Command(
        "hub_commands.verify",
        "Check that a model's files are those that passed parity. Needs no source.",
        ["my-org/my-model --revision step1000"],
    ),
    "import": Command(
        "convert_commands.import_model",
        "Convert a Hugging Face model to an OLMo-core checkpoint.",
        ["HuggingFaceTB/SmolLM2-135M-Instruct native"],
    ),
    "record": Command(
        "parity_commands.record",
        "Save a checkpoint's activations, for `parity --trace`.",
        ["run/step1000 trace.safetensors"],
    ),
    "extract": Command(
        "parity_commands.extract",
        "Write any checkpoint's weights under OLMo-core's names, to start a port.",
        ["run/step1000 my-port"],
    ),
    "demo": Command(
        "parity_commands.demo",
        "Build, convert and check a small hybrid. Works offline.",
        ["--model olmo3.5-tiny"],
    ),
    "docs": Command(
        "docs_command.docs",
        "List the pages of the manual, or print one.",
        ["support"],
    ),
}


def load_command(name: str) -> Any:
    """Import one of `COMMANDS`, and return it with all its arguments and flags."""
    command = COMMANDS[name]
    module_name, function_name = command.function.split(".")
    function = getattr(import_module(f"olmo_hybrid.cli.{module_name}"), function_name)
    examples = [f"  olmo-hybrid {name} {example}" for example in command.examples]
    # Typer does not rewrap a paragraph that starts with \b.
    epilog = "\n".join(["\b", "Examples:", *examples])
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, help=command.summary, epilog=epilog)(with_result_handling(function))
    return typer.main.get_command(single)


class _LazyGroup(TyperGroup):
    """Imports only the command that runs, so that `convert` does not wait for `hub` or `parity`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # The list in `--help`, and the suggestion after a typo, need only names and summaries.
        for name, command in COMMANDS.items():
            self.add_command(TyperCommand(name, help=command.summary))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        with reporting_startup_errors(ctx.meta["words"]):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, remaining = super().resolve_command(ctx, args)
        return name, load_command(str(name)), remaining

    def invoke(self, ctx: Any) -> Any:
        with reporting_startup_errors(ctx.meta["words"]):
            return super().invoke(ctx)


app = typer.Typer(
    cls=_LazyGroup,
    help="Convert OLMo-core checkpoints to and from Hugging Face, and prove it layer by layer.",
    epilog="Start with `olmo-hybrid demo`. Exit status: 0 for success, 1 when a check fails, "
    "2 for bad input or a refusal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        echo(f"olmo-hybrid {version('olmo-hybrid')}")
        raise typer.Exit


@app.callback()
def _before_every_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    # OLMo-core warns about every optional GPU library that is not installed.
    logging.getLogger("olmo_core").setLevel(logging.ERROR)
    logger = logging.getLogger("olmo_hybrid")
    logger.handlers = [TerminalLogHandler()]
    logger.propagate = False


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # Schedulers stop a job with SIGTERM. It gets the same cleanup as Ctrl-C.
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch and transformers creates millions of long-lived objects. With its default
    # threshold, the garbage collector spends over a second on them.
    gc.set_threshold(200_000)
    # Otherwise torch's idle threads busy-wait on the cores that are reading the next weights.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        app(prog_name="olmo-hybrid")
    except SystemExit as system_exit:
        # Skip the last garbage collection too.
        gc.freeze()
        if not interrupted:
            raise
        # An interrupt is the normal way to end `series --watch`, so that keeps its status.
        status = 2
        if "--watch" in sys.argv and system_exit.code in (0, 1):
            status = int(system_exit.code)
        # A normal exit would wait for any library thread that is stuck on a stalled server.
        sys.stdout.flush()
        os._exit(status)
