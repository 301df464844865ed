"""The `docs` command, which prints the manual that is installed with the package."""

from importlib.resources import files
from typing import Annotated

import typer

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.cli.results import CommandResult
from olmo_hybrid.cli.terminal import echo, show_table, write


def manual_pages() -> dict[str, str]:
    """Return the Markdown text of every page, by name."""
    pages = {}
    for file in sorted(files("olmo_hybrid.docs").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".md"):
            pages[file.name.removesuffix(".md")] = file.read_text(encoding="utf-8")
    return pages


def docs(
    page: Annotated[
        str | None, typer.Argument(help="The page to print. Without it, the pages are listed.")
    ] = None,
) -> CommandResult:
    """Print one page, or list the names and titles of all of them."""
    pages = manual_pages()
    titles = {name: text.partition("\n")[0].removeprefix("# ") for name, text in pages.items()}
    if page is None:
        show_table(("Page", "Title"), titles.items())
        echo("Read one with: olmo-hybrid docs PAGE")
        return CommandResult(lambda: {"pages": titles, "text": None})

    # A link in another page, such as `parity.md#tolerances`, can be pasted as it is.
    name = page.partition("#")[0].removeprefix("docs/").removesuffix(".md")
    if name not in pages:
        raise Refusal(
            "not_found",
            f"The manual has no page '{shorten(page)}'.",
            f"Choose one of {', '.join(pages)}.",
        )
    write(pages[name])
    return CommandResult(lambda: {"pages": {name: titles[name]}, "text": pages[name]})
