"""An export, run by transformers, against its source or a trace."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.architecture import Architecture, Mismatch, architecture_mismatches
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel, layer_of
from olmo_hybrid.convert.weights.mapping import target_shapes
from olmo_hybrid.parity.checks.config import check_config
from olmo_hybrid.parity.checks.files import check_files
from olmo_hybrid.parity.checks.generation import generation_runs
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.precision import check_precision
from olmo_hybrid.parity.checks.rounding import rounding_cost
from olmo_hybrid.parity.checks.tokenizer import check_tokenizer
from olmo_hybrid.parity.checks.usage import check_usage
from olmo_hybrid.parity.checks.weights import check_all_placed, precisions
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.diagnosis.diagnoser import Diagnoser
from olmo_hybrid.parity.examination import Examination
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.findings import Diagnosis, Finding, Measured, Note, Outcome, Ran
from olmo_hybrid.parity.inputs import check_generation_length
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.pairings.original import require_same_sizes, require_vocab, source_side
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.trace import Trace
from olmo_hybrid.parity.runners.transformers.loading import load_export, misfitting
from olmo_hybrid.parity.source import ExportSource, Source


def against_source(
    export: HfModel, source: Source, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    arch, ids = source.architecture, torch.tensor([source.input_ids])
    yield from _check_documents(export, arch, source.unsupported_settings)
    yield from check_usage(export, source.expected)
    stored = _Stored(export, source)
    try:
        yield from stored.read()
        dtypes, usual = precisions(stored.tensors)
        original = source_side(source, stored.mappings, dtypes, usual, options)
        comparison = yield from stored.examine(original, ids, source.used_vocab, options, progress)
        if options.check_weights and not isinstance(source, ExportSource):
            yield from check_all_placed(stored.mappings, source.tensors)
        if options.rounding:
            exact = source_side(source, [], {}, usual, options)
            cost = rounding_cost(
                exact, original, comparison.normed, ids, comparison.vocab_size, progress
            )
            yield Measured("rounding", cost)
    except ModelRunError as failure:
        yield from stored.explain(failure)
    yield from check_tokenizer(export, source.expected)


def against_trace(
    export: HfModel, location: Location, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    stored = _Stored(export, None)
    try:
        yield from stored.read()
        trace = Trace(location, main_dtype(stored.tensors), options.device)
        yield from _check_documents(
            export, *read_native(trace.model) if trace.model else (None, [])
        )
        check_generation_length(options, trace.input_ids.numel())
        needed = int(trace.input_ids.max()) + 1
        yield from stored.examine(trace, trace.input_ids, needed, options, progress)
    except ModelRunError as failure:
        yield from stored.explain(failure)
    yield Note("A trace holds no weights or tokenizer, so those were not checked.")


def _check_documents(
    export: HfModel, arch: Architecture | None, unsupported_settings: list[Mismatch]
) -> Iterator[Outcome]:
    for text, layer in unsupported_settings:
        yield Finding("settings", layer, CONFIG, f"in the source, {text}")
    yield from (Ran("files"), *check_files(export), Ran("config"), *check_config(export, arch))


class _Stored:
    """The export's tensors, laid out as the source, or else its own config, says that they are."""

    def __init__(self, export: HfModel, source: Source | None) -> None:
        self._export, self._source, self._built = export, source, None
        with suppress(Refusal):
            self._built = export.family.read(export.config)
        arch = source.architecture if source else self._built
        own = export.family.mappings(arch, arch.vocab_size) if arch and not source else []
        self.mappings = source.mappings(export.family) if source else own
        depth = len(arch.layers) if arch else 0
        self._fusion = Fusion.of(export.family, target_shapes(self.mappings), depth)
        self.tensors: dict[str, StoredTensor] = {}

    def read(self) -> Iterator[Outcome]:
        with errors_blame_model("its weights cannot be read"):
            tensors = self._export.tensors()
        self.tensors = self._fusion.recut(tensors)
        yield from (Measured("dtype", main_dtype(tensors)), Ran("precision"))
        yield from check_precision(self._export, tensors)
        if any(name == f"model.{tensor.name}" for name, tensor in tensors.items()):
            yield Note(
                'The tensor names lack the prefix "model.". transformers adds it as it loads '
                "them, but other runtimes may not."
            )
        if any("conv1d" in n and tensors.get(n) is not t for n, t in self.tensors.items()):
            yield Note(
                "The convolutions are fused or cut in equal thirds, a known bug of "
                "save_pretrained. This transformers loads them, but vLLM, mlx-lm and releases "
                "before 5.15 do not."
            )

    def examine(
        self,
        original: ModelRunner,
        ids: Tensor,
        needed_vocab: int,
        options: ParityOptions,
        progress: Progress | None,
    ) -> Generator[Outcome, None, Comparison]:
        yield Measured("length", ids.numel())
        config = self._export.family.defaults | self._export.config
        require_same_sizes(original, config.get("num_hidden_layers"), config.get("hidden_size"))
        side, outcomes = load_export(self._export, self.tensors, self._fusion, options.device)
        if both_exported := isinstance(self._source, ExportSource):
            # Whichever of the two is wider is rounded as the other is stored.
            theirs, usual = precisions(self._source.tensors)
            side.rounding = {
                k.target.name: theirs.get(k.source.name, usual).name for k in self.mappings
            }
        comparison = Comparison(original, side, ids, judge := Tolerances(options))
        try:
            require_vocab(original, side.vocab_size, needed_vocab, may_pad=both_exported)
            doctor = Diagnoser(side, self._export.config, judge)
            generate = partial(generation_runs, side, ids)
            Examination(comparison, self.mappings, options, outcomes, doctor, generate).run(
                progress
            )
        except ModelRunError:
            yield from outcomes
            raise
        yield from outcomes
        return comparison

    def explain(self, failure: ModelRunError) -> Iterator[Outcome]:
        """transformers may have given no list of keys, so place the fault by our own."""
        yield Finding("load", failure.layer, "the export", str(failure))
        for name in misfitting(self.tensors, self._fusion) if self.tensors else ():
            if layer_of(name) is not None:
                yield Finding("load", layer_of(name), name, f"{name} is missing or misshapen")
        if self._source and self._built:
            for text, layer in architecture_mismatches(
                self._source.architecture, self._built, "the export"
            ):
                yield Finding("settings", layer, CONFIG, text)
                yield Diagnosis(layer, "config", text, "Mend config.json, or convert again.")
