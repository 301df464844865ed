"""Help as people type a command: its arguments by name, and examples that can be copied."""

from typing import Any

from typer.core import TyperCommand

from olmo_hybrid.cli.results import refusing_usage


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with refusing_usage(list(args)):
            return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(_typed, self._of_kind("argument", ctx))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            with formatter.section(f"{kind.capitalize()}s"):
                formatter.write_dl([(_typed(p), _described(p)) for p in self._of_kind(kind, ctx)])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for words in (self.epilog or "").splitlines():
                formatter.write(f"  olmo-hybrid {self.name} {words}".rstrip() + "\n")

    def _of_kind(self, kind: str, ctx: Any) -> list[Any]:
        return [param for param in self.get_params(ctx) if param.param_type_name == kind]


def _typed(param: Any) -> str:
    if param.param_type_name == "argument":
        name = param.metavar or param.name.upper()
        return name if param.required else f"[{name}]"
    names = " / ".join(filter(None, map(", ".join, (param.opts, param.secondary_opts))))
    return names if param.is_flag else f"{names} {param.metavar}"


def _described(param: Any) -> str:
    shows_default = type(param.default) in (str, int)
    return f"{param.help} Default: {param.default}." if shows_default else param.help
