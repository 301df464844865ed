"""One parity run: the right pairing under exact arithmetic, its report, and its receipt."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.downloads import Snapshot
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.parity.failures import errors_blame_machine
from olmo_hybrid.parity.findings import Note, Outcome
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions
from olmo_hybrid.parity.report.naming import with_native_names
from olmo_hybrid.parity.report.receipt import (
    BackgroundHasher,
    add_runtime,
    current_receipt,
    write_receipt,
)
from olmo_hybrid.parity.report.report import Report
from olmo_hybrid.parity.source import NativeSource, Source


@dataclass(frozen=True)
class Run:
    """The pairings import torch, so each is imported only once the input is known to be sound."""

    options: ParityOptions
    progress: Progress | None

    def traced(self, model: HfModel, name: str, trace: ParsedLocation) -> Report:
        with errors_blame_machine():
            from olmo_hybrid.parity.pairings.export import against_trace

        report = self._report(
            against_trace(model, trace, self.options, self.progress), str(trace), name
        )
        model.folder.check_unchanged()
        return replace(report, kernels="recorded")

    def native(self, other: NativeSource, source: NativeSource) -> Report:
        with errors_blame_machine():
            from olmo_hybrid.parity.pairings.native import against_native

        report = self._against(source, against_native, other, other.name)
        other.check_unchanged()
        return report

    def model_object(self, model: Any, source: Source) -> Report:
        with errors_blame_machine():
            from olmo_hybrid.parity.pairings.port import against_model

        return self._against(source, against_model, model, type(model).__name__)

    def folder(self, model: HfFolder, location: Location, source: Source) -> Report:
        """Another runtime is tried only once transformers has passed these very files."""
        if self.options.runtime:
            from olmo_hybrid.parity.runtimes.process import runtime_python

            runtime_python(self.options)
        path, name = model.folder.path, str(ParsedLocation(location))
        if isinstance(model.folder, Snapshot) or not isinstance(source, NativeSource):
            return self._in(self.options.runtime, model, name, source)
        # Started first, so that it uses the core that importing torch leaves idle.
        with BackgroundHasher(path) as hashing:
            origin = source.provenance()
            if not (self.options.runtime and current_receipt(path, hashing.result(), origin)):
                report = self._pacing(hashing)._in(None, model, name, source)
                files = hashing.result() if report.passed else {}
                report = _saving(report, lambda: write_receipt(path, report, files, origin))
                if not self.options.runtime:
                    return report
                if not report.passed:
                    skipped = RUNTIMES[self.options.runtime]
                    return _noting(report, f"This is transformers' result. {skipped} was not run.")
            report = self._in(self.options.runtime, model, name, source)
            files = hashing.result()
            return _saving(report, lambda: add_runtime(path, report, files))

    def _pacing(self, hashing: BackgroundHasher) -> "Run":
        def progress(label: str, done: int, total: int) -> None:
            hashing.keep_pace(done / total)
            if self.progress:
                self.progress(label, done, total)

        return replace(self, progress=progress)

    def _in(self, runtime: str | None, model: HfFolder, name: str, source: Source) -> Report:
        pairing: Callable[..., Iterable[Outcome]]
        with errors_blame_machine():
            if runtime:
                from olmo_hybrid.parity.pairings.runtime import against_runtime as pairing
            elif self.options.trust_remote_code and model.has_foreign_code:
                from olmo_hybrid.parity.pairings.port import against_port_folder as pairing
            else:
                from olmo_hybrid.parity.pairings.export import against_source as pairing
        report = self._against(source, pairing, model, name)
        model.folder.check_unchanged()
        return report

    def _against(
        self, source: Source, pairing: Callable[..., Iterable[Outcome]], other: Any, name: str
    ) -> Report:
        outcomes = chain(
            map(Note, source.notes), pairing(other, source, self.options, self.progress)
        )
        report = self._report(outcomes, source.name, name)
        # No verdict stands, and no receipt changes, if either side was saved again meanwhile.
        source.check_unchanged()
        if report.findings:
            arch, family = source.architecture, getattr(other, "family", source.family)
            report.findings = with_native_names(
                report.findings, family.mappings(arch, arch.vocab_size)
            )
        return report

    def _report(self, outcomes: Iterable[Outcome], source: str, export: str) -> Report:
        from olmo_hybrid.parity.arithmetic import device_name, exact_arithmetic

        with errors_blame_machine(), exact_arithmetic(self.options.device):
            return Report.of(
                outcomes,
                source=source,
                export=export,
                tolerances=self.options.tolerances,
                device=device_name(self.options.device),
                kernels=self.options.kernels,
            )


def _saving(report: Report, write: Callable[[], None]) -> Report:
    try:
        write()
    except Refusal:
        return _noting(
            report, "The export's folder cannot be written to, so it has no new receipt."
        )
    return report


def _noting(report: Report, note: str) -> Report:
    return replace(report, notes=[*report.notes, note])
