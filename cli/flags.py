"""Generate a command's flags from an options dataclass. Also, the arguments that commands share."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import wraps
from typing import Annotated, Any

import typer

from olmo_hybrid.checkpoint.options import Flag, flag_name, flag_of
from olmo_hybrid.cli.results import CommandFunction, CommandResult

SourceArgument = Annotated[
    str,
    typer.Argument(help="A path or URL: a step folder, its model_and_optim or an unsharded model."),
]
OutArgument = Annotated[str, typer.Argument(help="The folder to write.")]
LayerwiseFlag = Annotated[
    bool, typer.Option("--layerwise", help="Show parity for every layer, mixer and MLP.")
]


def flags_from(options_class: Any) -> Callable[[CommandFunction], CommandFunction]:
    """Give a command one flag for each `option()` field of a dataclass.

    The command receives the values in its `**options`, under the names of the fields.

    Args:
        options_class: The dataclass that declares the options of the command's Python function.
    """

    def decorate(command: CommandFunction) -> CommandFunction:
        signature = inspect.signature(command)
        # Typer reads the signature, so `**options` is replaced there by the flags.
        parameters = list(signature.parameters.values())[:-1]
        for field in fields(options_class):
            if flag := flag_of(field):
                parameters.append(_parameter(field, flag))

        @wraps(command)
        def call(**arguments: Any) -> CommandResult:
            # Typer gives None for a repeatable flag that was not used. The field's default applies.
            return command(
                **{name: value for name, value in arguments.items() if value is not None}
            )

        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return call

    return decorate


def _parameter(field: Field, flag: Flag) -> inspect.Parameter:
    """Return the function parameter from which Typer makes this field's flag."""
    names = flag.names
    if not names:
        name = flag_name(field)
        # A switch that is on by default needs a second spelling that turns it off.
        names = (f"{name}/--no-{name.removeprefix('--')}",) if field.default is True else (name,)
    default: Any = field.default
    if isinstance(default, tuple):
        default = list(default) or None
    option = typer.Option(*names, help=flag.help, metavar=flag.metavar)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[_flag_type(field), option],
    )


def _flag_type(field: Field) -> Any:
    """Return the type of a flag's value. A field whose default is a tuple is repeatable."""
    if isinstance(field.default, tuple):
        return list[str]
    for simple_type in (bool, int, float):
        if field.type in (simple_type, simple_type | None):
            return simple_type
    # Paths, and options that take several types, are parsed by the Python function.
    return str
