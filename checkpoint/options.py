"""Declare an option once, as a dataclass field, for both the Python API and the command line."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from functools import wraps
from importlib import import_module
from typing import Any, Concatenate, ParamSpec, TypeVar

Keywords = ParamSpec("Keywords")
First = TypeVar("First")
Second = TypeVar("Second")
Options = TypeVar("Options")
Result = TypeVar("Result")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    help: str
    names: tuple[str, ...] = ()
    """Such as `--eos-token`. Without any, the field's name is used, with dashes."""
    metavar: str | None = None


def option(default: Value, help: str, *names: str, metavar: str | None = None) -> Any:
    """Return a dataclass field that is also a command-line flag.

    Args:
        default: The value when the option is not given.
        help: One or two sentences, for `--help` and for the function's docstring.
        names: The flag's spellings, where they are not the field's name with dashes.
        metavar: What `--help` calls the flag's value.
    """
    return field(default=default, metadata={"flag": Flag(help, names, metavar)})


def flag_of(option_field: Field) -> Flag | None:
    """Return a field's flag, or None if the field is only for the Python API."""
    return option_field.metadata.get("flag")


def flag_name(option_field: Field) -> str:
    """Return what a user types for an option, such as `--eos-token`."""
    flag = flag_of(option_field)
    if flag and flag.names:
        return flag.names[0]
    return "--" + option_field.name.replace("_", "-")


def keyword_options(
    options_class: Callable[Keywords, Options],
) -> Callable[
    [Callable[[First, Second, Options], Result]],
    Callable[Concatenate[First, Second, Keywords], Result],
]:
    """Let callers of `function(first, second, options)` pass each option as a keyword argument.

    Type checkers, `help` and `inspect.signature` all see the keywords. The function itself stays
    available as `__wrapped__`.

    Args:
        options_class: A dataclass whose fields are keyword-only.
    """

    def decorate(function: Callable[..., Result]) -> Any:
        signature = inspect.signature(function)
        first, second, _ = signature.parameters.values()
        keywords = inspect.signature(options_class).parameters.values()
        public_signature = signature.replace(parameters=[first, second, *keywords])

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            given: dict[str, Any] = public_signature.bind(*args, **kwargs).arguments
            first_value = given.pop(first.name)
            second_value = given.pop(second.name)
            make_options: Callable[..., Options] = options_class
            return function(first_value, second_value, make_options(**given))

        call.__signature__ = public_signature  # type: ignore[attr-defined]
        call.__doc__ = f"{inspect.getdoc(function)}\n\n{_keyword_docs(options_class)}"
        return call

    return decorate


def _keyword_docs(options_class: Any) -> str:
    lines = ["Keyword Args:"]
    for option_field in fields(options_class):
        if flag := flag_of(option_field):
            lines.append(f"    {option_field.name}: {flag.help}")
    return "\n".join(lines)


def lazy_imports(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which imports each public name on first use.

    With it, `--help` can read the package's options without loading numpy.

    Args:
        package: The package's name.
        modules: For each public name, the module of the package that defines it.
    """

    def get_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return get_attribute
