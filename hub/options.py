"""The options of `push` and `series`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.options import option
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.options import DryRunOptions, ExportOptions
from olmo_hybrid.hub.run.summary import StepResult


@dataclass(frozen=True, kw_only=True)
class CardOptions:
    """What the model card says besides our own section, and the license file beside it."""

    license: str | None = option(None, "The license's id, such as apache-2.0.", metavar="ID")
    base_model: str | Sequence[str] = option(
        (), "The Hub model that it was trained from. Repeatable.", metavar="HUB_ID"
    )
    tags: Sequence[str] = option((), "A tag for the card. Repeatable.", "--tag", metavar="TAG")
    card_template: Location | None = option(
        None,
        "Your own model card. Our section goes at {{section}}, or at its end.",
        metavar="FILE",
    )
    license_file: Location | None = option(
        None, "A file with the license's text, to upload.", metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class UploadOptions(CardOptions):
    """The options that `push` and `series` share."""

    public: bool = option(False, "Make a new repo public. It is private otherwise.", "--public")


@dataclass(frozen=True, kw_only=True)
class PushOptions(DryRunOptions, UploadOptions):
    """The options of `push`."""

    revision: str = option("main", "The branch to write.", metavar="BRANCH")
    ask_hub: bool = option(False, "With --dry-run, also show what would be deleted.", "--ask-hub")
    verify: bool = option(True, "Require a parity receipt. Without one, the card says so.")

    def __post_init__(self) -> None:
        if self.ask_hub and not self.dry_run:
            raise Refusal("missing_option", "--ask-hub is only for a dry run.", "Add --dry-run.")


@dataclass(frozen=True, kw_only=True)
class SeriesOptions(ExportOptions, UploadOptions):
    """The options of `series`. Those that it inherits apply to every step."""

    steps: Sequence[int | str] = option(
        (), "Only these steps: 1000,2000 or 1000-5000 or last.", metavar="LIST"
    )
    stages: Sequence[str] = option(
        (), "Only this stage or ingredient of a list. Repeatable.", "--stage", metavar="NAME"
    )
    watch: bool = option(False, "Keep running, and take each step as training saves it.", "--watch")
    idle_timeout: float | None = option(
        None,
        "End --watch once nothing is saved for this long. Default: never.",
        metavar="SECONDS",
    )
    push: str | None = option(None, "Push each step to a branch of this repo.", metavar="REPO_ID")
    branch: str = option(
        "{name}", "Branch names, from {name}, {stage} and {step}.", metavar="TEMPLATE"
    )
    main: bool = option(False, "Also put the last step on main.", "--main")
    delete_after_push: bool = option(
        False, "Delete each export once its push is verified.", "--delete-after-push"
    )
    scheduler: str | None = option(None, "Run on this Dask cluster.", metavar="ADDRESS")
    overwrite: bool = option(
        False, "Also replace edited exports, and other models here and on the Hub.", "--overwrite"
    )
    json: Location | None = None
    """A file that gets a copy of the summary in `series.json`."""
    progress: Progress | None = None
    on_step: Callable[[StepResult], None] | None = None
    """Called with each step's result, as soon as that step has ended."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.idle_timeout is None:
            return
        if not self.watch:
            raise Refusal("missing_option", "--idle-timeout is only for --watch.", "Add --watch.")
        if not self.idle_timeout > 0:
            raise Refusal(
                "invalid_option",
                f"--idle-timeout is {self.idle_timeout}.",
                "Give a positive number of seconds.",
            )
