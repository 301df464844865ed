"""One step of a series on its way through the stages."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olmo_hybrid.checkpoint.errors import FatalError, OutputExistsError, Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.hub.card_settings import CardSettings
from olmo_hybrid.hub.options import SeriesOptions
from olmo_hybrid.hub.run.state import StepState, save_state
from olmo_hybrid.hub.run.steps import Step
from olmo_hybrid.hub.run.summary import StepResult
from olmo_hybrid.parity.hashing import FileStates

if TYPE_CHECKING:
    from olmo_hybrid.hub.branch import Branch


# Dask logs the `repr` of what it runs, and an option may be a URL with a secret in it.
@dataclass(repr=False)
class StepTask:
    """What to do for a step, and what each stage leaves for the next. Only `state` is stored."""

    step: Step
    out: Path
    options: SeriesOptions
    card_settings: CardSettings
    branches: list[str] = field(default_factory=list)
    """The step's own branch, followed by main if it goes there too. Empty without `--push`."""
    run_steps: list[Step] = field(default_factory=list)
    """For the step that goes on main: every step of the run, to tell which of them are later."""

    state: StepState = field(default_factory=StepState)
    has_saved_state: bool = False
    notes: list[str] = field(default_factory=list)
    status: str = "skipped"
    """It becomes 'done' once parity runs or a branch is pushed."""

    checkpoint: Checkpoint | None = None
    """Open from the convert stage to the check stage. None if there is nothing to check."""
    download_cache: ExitStack = field(default_factory=ExitStack)
    """Keeps a remote checkpoint on the local disk, so that the check does not download it again."""
    work: str = ""
    stamp: str | None = None
    """These two go into the state once the export has passed."""
    checked_files: FileStates | None = None
    """The export's files as parity began. If they have not changed, a push need not hash them."""

    result: StepResult | None = None
    """Set once the step has ended. The remaining stages then do nothing."""
    error: Refusal | None = None

    @property
    def export(self) -> Path:
        """The folder of the step's export."""
        return self.out / self.step.name

    @property
    def source(self) -> str:
        """The step's checkpoint, without any secret that its URL has."""
        return str(self.step.source)

    @property
    def repo_id(self) -> str:
        """The repo that `--push` names."""
        assert self.options.push is not None
        return self.options.push

    @property
    def was_refused_before_writing(self) -> bool:
        """Whether the step was refused for what the user asked, before anything was written."""
        return isinstance(self.error, FatalError | OutputExistsError) and not self.has_saved_state

    def open_branch(self, name: str) -> "Branch":
        """Return a branch of the repo. Only this imports huggingface_hub, which is slow to load."""
        from olmo_hybrid.hub.branch import Branch

        return Branch(self.repo_id, name)

    def save_state(self) -> None:
        """Write the state to the output folder."""
        save_state(self.out, self.step.name, self.state)
        self.has_saved_state = True

    def close_checkpoint(self) -> None:
        """Free the checkpoint's index and its download cache."""
        self.checkpoint = None
        self.download_cache.close()

    def end(self, status: str, message: str = "", **details: Any) -> None:
        """Set the step's result. `details` are further fields of `StepResult`."""
        self.close_checkpoint()
        self.result = StepResult(
            name=self.step.name,
            step=self.step.number,
            stage=self.step.stage,
            source=self.source,
            status=status,
            message=message,
            branch=self.branches[0] if self.branches else None,
            **details,
        )

    def end_with_error(self, error: Refusal) -> None:
        """Set the step's result to an error."""
        error_class = Refusal
        for special_class in (FatalError, OutputExistsError):
            if isinstance(error, special_class):
                error_class = special_class
        # A copy has no traceback, which would keep the checkpoint's index in memory.
        self.error = error_class(error.code, error.cause, error.next_step)
        self.end("error", str(error), code=error.code)
