"""The steps of a parity run that depend on the kind of the candidate."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.weights.mapping import WeightMapping
from olmo_hybrid.parity.checks.base import Check, Comparison
from olmo_hybrid.parity.failures import ModelRunError
from olmo_hybrid.parity.matching.port import PortWeights
from olmo_hybrid.parity.models import (
    Candidate,
    Original,
)
from olmo_hybrid.parity.opening import (
    open_original,
)
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.results import CheckResult, RunResults
from olmo_hybrid.parity.runners.base import Batch, ModelRunner
from olmo_hybrid_ref.reference import Rounding


@dataclass(frozen=True)
class CandidateWeights:
    """How the candidate stores its weights."""

    dtype: str
    mappings: list[WeightMapping]
    """From the original's tensors to the candidate's. Empty if the architecture is not known."""
    rounding: dict[str, Rounding] = field(default_factory=dict)
    """How to round each of the original's tensors."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """An export's tensors, in the released layout."""
    fusion: Fusion = field(default_factory=lambda: Fusion({}, {}))
    module: Any = None
    """The torch module of a port or of a model object."""
    port: PortWeights = field(default_factory=PortWeights)
    """Where that module holds the original's weights."""


@dataclass(frozen=True)
class Checker(ABC):
    """Checks one kind of candidate. The driver calls the methods in the order of this class."""

    original: Original
    candidate: Candidate
    options: ParityOptions

    label: ClassVar[str]
    """What a finding calls the candidate."""
    compares_weights: ClassVar[bool] = True
    always_generates: ClassVar[bool] = False
    """Whether generation is checked even without `--generation`."""
    may_overflow: ClassVar[bool] = True
    """Whether parity can see if its activations would overflow in float16."""

    @property
    def family(self) -> Family | None:
        """The family whose tensor names the candidate is expected to have."""
        return self.original.family

    @property
    def kernels(self) -> str:
        """The kernels that the original runs with, for the report."""
        return self.options.kernels

    def check_before_loading(self) -> list[CheckResult]:
        """Check the candidate's small files."""
        return []

    def watch_files(self, run: RunResults) -> AbstractContextManager[None]:
        """Return the context in which the candidate is loaded and run."""
        return nullcontext()

    @abstractmethod
    def read_weights(self, run: RunResults) -> CandidateWeights:
        """Return how the candidate stores its weights, and add the checks of that to `run`."""

    def open_original(
        self, weights: CandidateWeights, run: RunResults
    ) -> tuple[ModelRunner, Batch]:
        """Return the original's runner and the input.

        The original's weights are rounded as the candidate stores its own, so that a correct
        candidate has exactly the same weights.
        """
        return open_original(self.original, weights.rounding, weights.dtype, self.options)

    def open_candidate(
        self,
        weights: CandidateWeights,
        original_runner: ModelRunner,
        batch: Batch,
        run: RunResults,
        cleanup: ExitStack,
    ) -> ModelRunner:
        """Return the candidate's runner. Raise `ModelRunError` if it cannot be compared at all."""
        raise NotImplementedError("This kind of candidate shows no layers.")

    def diagnosis_checks(self, runner: ModelRunner) -> list[Check]:
        """Return the checks that look for the cause of a failure."""
        return []

    def check_coverage(
        self, comparison: Comparison, weights: CandidateWeights
    ) -> list[CheckResult]:
        """Check or report the weights and the behavior that a finished comparison did not reach."""
        return []

    def explain_error(self, error: ModelRunError, run: RunResults) -> CheckResult:
        """Return the findings for a candidate that cannot be loaded, or cannot run to its end."""
        result = CheckResult("load")
        result.fail(self.label, str(error), error.layer)
        return result

    def check_after_running(self, run: RunResults) -> list[CheckResult]:
        """Run the last checks. They run even if the candidate could not."""
        return []
