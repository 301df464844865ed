"""Set up both sides of a check from what is on disk, and run it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from olmo_hybrid.checkpoint.dtypes import DTYPES
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.places import Location
from olmo_hybrid.checkpoint.tensors import StoredTensor
from olmo_hybrid.convert.architecture import Architecture, Objection, differences
from olmo_hybrid.convert.hf_model import HfModel, fused_groups, layer_of, released_layout
from olmo_hybrid.convert.links import Link, target_shapes
from olmo_hybrid.convert.native_reader import read_native
from olmo_hybrid_ref import Reference

from .checks.config import check_config
from .checks.files import check_files
from .checks.precision import check_precision, main_dtype
from .checks.tokenizer import check_tokenizer
from .checks.usage import check_usage
from .comparison import Comparison
from .drift import measure_drift
from .expected import Maker
from .export_model import ExportModel
from .failures import ExportFailure, blaming_export
from .findings import Diagnosis
from .loading import load_export
from .options import ParityOptions
from .original import Original, RunningOriginal
from .report import Report
from .source_side import Source
from .traces import Trace
from .weights import precision, roundings


@dataclass
class Check:
    export: HfModel
    options: ParityOptions
    report: Report
    progress: Progress | None

    def against_source(self, source: Source) -> None:
        export, report, arch = self.export, self.report, source.architecture
        self._check_documents(arch, source.unplaceable)
        report.add("config", check_usage(export, source.expected))
        links = export.family.links(arch, arch.vocab)
        try:
            stored = self._stored(links)
            dtypes = {name: precision(t, DTYPES[report.dtype]) for name, t in stored.items()}
            rounding = roundings(links, dtypes, DTYPES[report.dtype])
            reference = self._reference(source, rounding)
            original = RunningOriginal(reference, source.input_ids)
            comparison = self._comparison(original, stored, links, source.used_vocab)
            comparison.run(
                self._unrounded_logits(source) if self.options.rounding else None, self.progress
            )
        except ExportFailure as failure:
            self._explain(failure, links)
            with suppress(Refusal):
                for text, layer in differences(
                    arch, export.family.read(export.config), "the export"
                ):
                    report.fail("settings", layer, "config.json", text)
                    fix = "Mend config.json, or convert again."
                    report.diagnoses.append(Diagnosis(layer, "config", text, fix))
        else:
            if self.options.check_weights:
                comparison.weights.finish(source.checkpoint.tensors)
            comparison.recognise_other_weights()
            comparison.judge_built_up(
                lambda: measure_drift(
                    self._reference(source, rounding), original.input_ids, self.progress
                )
            )
            if reference.routed_slots:
                report.capacity = {
                    "dropped": reference.dropped_slots,
                    "routed": reference.routed_slots,
                }
        self._check_tokenizer(source)

    def _check_documents(self, arch: Architecture | None, unplaceable: list[Objection]) -> None:
        for text, layer in unplaceable:
            self.report.fail("settings", layer, "config.json", f"in the source, {text}")
        self.report.add("files", check_files(self.export))
        self.report.add("config", check_config(self.export, arch))

    def _check_tokenizer(self, source: Source) -> None:
        expected, report = source.expected, self.report
        if self.export.has_tokenizer:
            report.add("tokenizer", check_tokenizer(self.export, expected))
            if expected.tokenizer is None:
                report.ran.remove("tokenizer")
        elif expected.maker is Maker.CONVERT and not expected.told.no_tokenizer:
            report.fail("tokenizer", None, "tokenizer", "the tokenizer that convert wrote is gone")
        else:
            report.notes.append("The export has no tokenizer to check.")

    def against_trace(self, location: Location) -> None:
        links = []
        with suppress(Refusal):
            arch = self.export.family.read(self.export.config)
            links = self.export.family.links(arch, arch.vocab)
        try:
            stored = self._stored(links)
            trace = Trace(location, self.report.dtype, self.options.device)
            self._check_documents(*read_native(trace.model) if trace.model else (None, []))
            comparison = self._comparison(trace, stored, links, int(trace.input_ids.max()) + 1)
            comparison.run(None, self.progress)
            comparison.judge_built_up(None)
        except ExportFailure as failure:
            self._explain(failure, links)
        self.report.notes.append(
            "A trace holds no weights or tokenizer, so those were not checked."
        )

    def _stored(self, links: list[Link]) -> dict[str, StoredTensor]:
        with blaming_export("its weights cannot be read"):
            tensors = self.export.tensors()
        self.report.dtype = main_dtype(tensors)
        self.report.add("precision", check_precision(self.export, tensors))
        shapes = target_shapes(links)
        stored = released_layout(tensors, shapes)
        convolutions = [
            name for names in fused_groups(shapes).values() for name in names if "conv1d" in name
        ]
        if any(
            n in stored and (n not in tensors or tensors[n].shape != stored[n].shape)
            for n in convolutions
        ):
            self.report.notes.append(
                "The convolutions are fused or cut in equal thirds, "
                "a known bug of save_pretrained. "
                "This transformers loads them, but vLLM, mlx-lm and releases before 5.15 do not."
            )
        return stored

    def _reference(self, source: Source, rounding: dict | None = None) -> Reference:
        return Reference(
            source.checkpoint, rounding, device=self.options.device, kernels=self.options.kernels
        )

    def _comparison(
        self,
        original: Original,
        stored: dict[str, StoredTensor],
        links: list[Link],
        needed_vocab: int,
    ) -> Comparison:
        config, report = self.export.config, self.report
        report.length = original.input_ids.numel()
        if (depth := config.get("num_hidden_layers")) != original.depth:
            first_odd = min(depth, original.depth) if type(depth) is int and depth >= 0 else None
            raise ExportFailure(
                f"it has {depth} layers where the source has {original.depth}", first_odd
            )
        if config.get("hidden_size") != original.width:
            raise ExportFailure(
                f"its width is {config.get('hidden_size')} where the source's is {original.width}"
            )
        shapes = target_shapes(links)
        complete = all(name in stored and stored[name].shape == shapes[name] for name in shapes)
        model = load_export(self.export, stored, report, complete=complete)
        if not needed_vocab <= (vocab := model.config.vocab_size) <= original.vocab:
            raise ExportFailure(
                f"it has {vocab:,} embeddings where the source has {original.vocab:,} and uses "
                f"{needed_vocab:,}"
            )
        export = ExportModel(model, stored, target_shapes(links), self.options.device)
        return Comparison(original, export, links, config, self.options, report)

    def _unrounded_logits(self, source: Source) -> Iterator[Tensor]:
        original = RunningOriginal(self._reference(source), source.input_ids)
        original.embeddings()
        for index in range(original.depth):
            with original.layer(index):
                if self.progress:
                    self.progress("Measuring rounding", index + 1, original.depth)
        original.final_norm()
        yield from original.logits()

    def _explain(self, failure: ExportFailure, links: list[Link]) -> None:
        """transformers gave no list of keys, so place the fault by our own."""
        self.report.fail("load", failure.layer, "the export", str(failure))
        with suppress(Refusal):
            shapes = target_shapes(links)
            stored = released_layout(self.export.tensors(), shapes)
            for name, shape in shapes.items():
                if layer_of(name) is not None and (
                    name not in stored or stored[name].shape != shape
                ):
                    self.report.fail(
                        "load", layer_of(name), name, f"{name} is missing or misshapen"
                    )
