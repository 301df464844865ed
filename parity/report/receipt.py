"""The receipt: the record of its last parity run that an export carries.

`push` publishes the receipt with the model, so nothing in it may name a path.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, join_names
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.documents import check_version, read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.checkpoint.storage.staging import write_file
from olmo_hybrid.convert.hf.files import RECEIPT, TOKENIZER_FILES, matches
from olmo_hybrid.convert.metadata.export_metadata import KEY, read_export_metadata
from olmo_hybrid.parity.options import DEFAULT_LENGTH, TOLERANCES
from olmo_hybrid.parity.report.report import Report, library_versions
from olmo_hybrid.parity.results import SettledOutput, Use

RECEIPT_VERSION = 1
_DAMAGED = "its parity receipt is damaged"
_RUN_PARITY = "Check the model against its checkpoint with `olmo-hybrid parity`."


@dataclass(frozen=True)
class ReceiptSource:
    """The checkpoint that the export was compared with."""

    identity: str | None = None
    """A digest of the checkpoint's config, index and smallest tensors."""
    step: int | None = None
    borrowed: bool = False
    """Whether the architecture came from a base model or a preset."""
    preset: str | None = None
    base_chat_template: bool = False
    """Whether the chat template is the base model's."""
    ingredients: list[dict[str, Any]] = field(default_factory=list)
    """For an average, the `name` and `weight` of each checkpoint in it."""


@dataclass(frozen=True)
class ReceiptPoint:
    """The error in one output, such as a layer's. A figure that was NaN or infinite is None."""

    name: str
    max_abs: float | None
    relative: float | None
    isolated_relative: float | None
    passed: bool = False


@dataclass(frozen=True)
class ReceiptGradients:
    """The result of `parity --gradients`."""

    relative: float | None
    """The largest relative error of any gradient."""
    weights: bool = False
    """Whether the weights' gradients were compared, besides those of the layers' inputs."""


@dataclass(frozen=True)
class RuntimeFailurePoint:
    """Where another runtime first failed. The message is left out, since it may quote a path."""

    check: str
    layer: int | None = None


@dataclass(frozen=True)
class RuntimeResult:
    """The result of `parity --runtime`."""

    name: str
    version: str
    first_failure: RuntimeFailurePoint | None
    dtype: str | None = None
    passed: bool = False
    length: int = 0
    tolerances: dict[str, float | None] = field(default_factory=dict)
    max_abs: float | None = None
    """The largest error in the last output that was compared."""


@dataclass(frozen=True)
class PackedRecord:
    """The result of `parity --packed`."""

    passed: bool
    transformers: str
    """The version that ran. A later run that keeps this record may have another."""
    stock_class: bool = False
    documents: list[int] = field(default_factory=list)
    calls: list[list[str]] = field(default_factory=list)
    """The names of the model's arguments in each call."""
    first_layer: int | None = None
    """The first layer that failed."""
    causes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Receipt:
    """The contents of `parity_receipt.json`. Most fields are those of the `Report`."""

    passed: bool
    files: dict[str, str]
    """The SHA-256 of each model file. It is empty if the run failed."""
    source: ReceiptSource = field(default_factory=ReceiptSource)
    checks: dict[str, str] = field(default_factory=dict)
    tolerances: dict[str, float | None] = field(default_factory=dict)
    length: int | None = None
    dtype: str = ""
    device: str = ""
    kernels: str = ""
    points: list[ReceiptPoint] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    rounding: dict[str, float | None] | None = None
    gradients: ReceiptGradients | None = None
    noise: dict[str, Any] | None = None
    settled: list[SettledOutput] = field(default_factory=list)
    code: dict[str, Any] | None = None
    uses: list[Use] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    runtimes: dict[str, RuntimeResult] = field(default_factory=dict)
    packed: PackedRecord | None = None
    version: int = RECEIPT_VERSION

    def problem(self) -> str | None:
        """Return why this receipt does not verify the files that it lists, or None if it does."""
        if not self.passed:
            return "its last parity run failed"
        for name, default in TOLERANCES.items():
            tolerance = self.tolerances.get(name)
            if tolerance is None:
                return _DAMAGED
            if not tolerance <= default:
                return f"its parity run had a looser {name} than the default"
        if self.length is None or "weights" not in self.checks or "tokenizer" not in self.checks:
            return _DAMAGED
        if self.length < DEFAULT_LENGTH:
            return f"its parity run had a shorter input than the default {DEFAULT_LENGTH} tokens"
        if self.checks["weights"] != "passed":
            return "its parity run did not check the weights"
        if self.unchecked:
            return f"parity could not check all of it. {self.unchecked[0].rstrip('.')}"
        has_tokenizer = any(matches(file, TOKENIZER_FILES) for file in self.files)
        if has_tokenizer and self.checks["tokenizer"] != "passed":
            return "its parity run did not check the tokenizer"
        if not self.points or not self.source.identity:
            return _DAMAGED
        return None

    def staleness(self, files: dict[str, str]) -> str | None:
        """Return which files have changed since parity ran, in words, or None if none has.

        Args:
            files: The SHA-256 that each model file has now.
        """
        names = sorted(self.files.keys() | files.keys())
        changed = [name for name in names if self.files.get(name) != files.get(name)]
        if not changed:
            return None
        return f"its receipt is stale: {join_names(changed)} changed since parity ran"


def parse_receipt(document: dict[str, Any], where: str) -> Receipt:
    """Return the receipt that a JSON object holds. Raise a `Refusal` if it is damaged or too new.

    Args:
        document: The parsed JSON.
        where: The file's name, for messages.
    """
    check_version(document, RECEIPT_VERSION, where)
    return parse_record(Receipt, document, where, _RUN_PARITY)


def load_receipt(folder: Path) -> Receipt | None:
    """Return an export's receipt, or None if it has none."""
    document = _read_document(folder)
    if document is None:
        return None
    return parse_receipt(document, f"{folder}/{RECEIPT}")


def current_receipt(folder: Path, files: dict[str, str], source: dict[str, Any]) -> Receipt | None:
    """Return an export's receipt if it says that these files passed against this source.

    Args:
        folder: The export.
        files: The SHA-256 that each model file has now.
        source: The fields of the `ReceiptSource`.
    """
    try:
        receipt = load_receipt(folder)
    except Refusal:
        return None
    if receipt is None or not receipt.passed:
        return None
    if receipt.files != files or receipt.source.identity != source["identity"]:
        return None
    return receipt


def write_receipt(
    folder: Path, report: Report, files: dict[str, str], source: dict[str, Any]
) -> None:
    """Write the receipt of a run with transformers.

    Args:
        folder: The export.
        report: The run's report.
        files: The SHA-256 of each model file.
        source: The fields of the `ReceiptSource` that apply to this checkpoint.
    """
    points = []
    for point in report.points:
        if point.is_layer or point.layer is None:
            isolated = point.isolated.relative if point.isolated else None
            points.append(
                ReceiptPoint(point.name, point.max_abs, point.relative, isolated, point.passed)
            )
    figures = report.to_dict()
    # What other runtimes found still holds if neither the files nor the source have changed.
    earlier = current_receipt(folder, files, source)
    packed = _packed_record(report, earlier)
    checks = report.checks
    if packed:
        checks["packed"] = "passed" if packed.passed else "failed"
    receipt = Receipt(
        passed=report.export_passed,
        files=files,
        checks=checks,
        packed=packed,
        tolerances=figures["tolerances"],
        length=report.length,
        dtype=report.dtype,
        device=report.device,
        kernels=report.kernels,
        points=points,
        unchecked=report.unchecked,
        rounding=figures["rounding"],
        gradients=_gradients(report),
        noise=figures["noise"],
        # A failed run may have figures that are NaN, and it gets no card.
        settled=report.settled if report.passed else [],
        code=figures["code"],
        uses=[Use(**use) for use in figures["uses"]],
        versions=figures["versions"],
        runtimes=earlier.runtimes if earlier else {},
    )

    document = asdict(receipt)
    document["source"] = source
    if not receipt.runtimes:
        del document["runtimes"]
    # A copy on the Hub has no manifest, so the receipt carries the options that convert was given.
    metadata = read_export_metadata(LocalFolder(folder))
    if metadata:
        document[KEY] = replace(metadata, tokenizer_place=None).to_record()
    _write_document(folder, _without_parent_folders(document))


def _packed_record(report: Report, earlier: Receipt | None) -> PackedRecord | None:
    """Return this run's result on packed documents, or else that of an earlier run on the files."""
    if report.packed:
        findings = [finding for finding in report.findings if finding.check == "packed"]
        layers = [finding.layer for finding in findings if finding.layer is not None]
        return PackedRecord(
            passed=not findings,
            transformers=library_versions()["transformers"],
            stock_class=report.packed.stock_class,
            documents=report.packed.documents,
            calls=[call.arguments for call in report.packed.calls],
            first_layer=min(layers, default=None),
            causes=report.packed.causes,
        )
    if earlier is None or earlier.packed is None:
        return None
    if earlier.packed.passed and earlier.problem():
        # A pass with loose tolerances or a short input must not become part of a strict receipt.
        return None
    return earlier.packed


def _gradients(report: Report) -> ReceiptGradients | None:
    if report.checks["gradients"] != "passed":
        return None
    relative = max(stage.largest_error for stage in report.gradients)
    return ReceiptGradients(relative, any(stage.weights for stage in report.gradients))


def add_runtime(folder: Path, report: Report, files: dict[str, str]) -> None:
    """Add another runtime's result to the receipt. The rest of it stays as it is.

    Args:
        folder: The export.
        report: The report of the run with `--runtime`.
        files: The SHA-256 of each model file. Nothing is added if the receipt lists other files.
    """
    document = _read_document(folder)
    figures = report.to_dict()
    runtime = figures["runtime"]
    if document is None or runtime is None or document.get("files") != files:
        return
    failure = report.first_failure
    result = RuntimeResult(
        name=runtime["name"],
        version=runtime["version"],
        dtype=runtime["dtype"],
        passed=report.passed,
        length=report.length,
        tolerances=figures["tolerances"],
        max_abs=report.points[-1].max_abs if report.points else None,
        first_failure=RuntimeFailurePoint(failure.check, failure.layer) if failure else None,
    )
    document.setdefault("runtimes", {})[result.name] = asdict(result)
    _write_document(folder, document)


def published_receipt(folder: Path) -> bytes:
    """Return the receipt to upload. Release 0.1.0 wrote an average's parent folders into it."""
    document = _read_document(folder) or {}
    public = _without_parent_folders(document)
    if public == document:
        return read_file(folder / RECEIPT)
    return to_json(public)


def _without_parent_folders(document: dict[str, Any]) -> dict[str, Any]:
    """Return the receipt with only the last part of each ingredient's path.

    An average names its steps with the parent folders that tell them apart, which may be private.
    """
    source = document.get("source")
    if not isinstance(source, dict) or not isinstance(source.get("ingredients"), list):
        return document
    public = []
    for ingredient in source["ingredients"]:
        if isinstance(ingredient, dict) and isinstance(ingredient.get("name"), str):
            ingredient = ingredient | {"name": ingredient["name"].rpartition("/")[2]}
        public.append(ingredient)
    return document | {"source": source | {"ingredients": public}}


def _read_document(folder: Path) -> dict[str, Any] | None:
    return read_versioned(LocalFolder(folder), RECEIPT, RECEIPT_VERSION)


def _write_document(folder: Path, document: dict[str, Any]) -> None:
    write_file(folder / RECEIPT, to_json(document), follow_link=False)
