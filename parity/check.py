"""Set up both sides of a check from what is on disk, and run it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from olmo_hybrid.checkpoint.dtypes import DTYPES
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.folders import Location
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.tensors import StoredTensor
from olmo_hybrid.convert.architecture import differences
from olmo_hybrid.convert.hf_model import HfModel, fused_groups, released_layout
from olmo_hybrid.convert.links import Link, target_shapes
from olmo_hybrid_ref import Reference

from .comparison import Comparison
from .export_model import ExportModel
from .loading import LoadFailure, layer_of, load_export, main_dtype
from .options import ParityOptions
from .original import Original, RunningOriginal
from .report import Diagnosis, Report
from .source_side import Source
from .tokenizer_check import check_tokenizer, has_tokenizer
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
        for text, layer in source.unplaceable:
            report.fail("settings", layer, "config.json", f"in the source, {text}")
        links = export.family.links(arch, arch.vocab)
        try:
            stored = self._stored(links)
            dtypes = {name: precision(t, DTYPES[report.dtype]) for name, t in stored.items()}
            reference = self._reference(source, roundings(links, dtypes, DTYPES[report.dtype]))
            original = RunningOriginal(reference, source.input_ids)
            comparison = self._comparison(original, stored, links, source.used_vocab)
            comparison.run(
                self._unrounded_logits(source) if self.options.rounding else None, self.progress
            )
        except LoadFailure as failure:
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
            if reference.routed_slots:
                report.capacity = {
                    "dropped": reference.dropped_slots,
                    "routed": reference.routed_slots,
                }

        if not has_tokenizer(export):
            report.notes.append("The export has no tokenizer to check.")
        elif source.tokenizer is None:
            report.notes.append(
                "The source's tokenizer could not be read. Pass --tokenizer to check the export's."
            )
        else:
            check_tokenizer(export, source, source.tokenizer, report)

    def against_trace(self, location: Location) -> None:
        links = []
        with suppress(Refusal):
            arch = self.export.family.read(self.export.config)
            links = self.export.family.links(arch, arch.vocab)
        try:
            stored = self._stored(links)
            trace = Trace(location, self.report.dtype, self.options.device)
            needed = int(trace.input_ids.max()) + 1
            self._comparison(trace, stored, links, needed).run(None, self.progress)
        except LoadFailure as failure:
            self._explain(failure, links)
        self.report.notes.append(
            "A trace holds no weights or tokenizer, so those were not checked."
        )

    def _stored(self, links: list[Link]) -> dict[str, StoredTensor]:
        try:
            tensors = self.export.tensors()
        except Refusal as refusal:
            raise LoadFailure(str(refusal).rstrip(".")) from None
        self.report.dtype = main_dtype(tensors)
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
            raise LoadFailure(
                f"it has {depth} layers where the source has {original.depth}", first_odd
            )
        if config.get("hidden_size") != original.width:
            raise LoadFailure(
                f"its width is {config.get('hidden_size')} where the source's is {original.width}"
            )
        model = load_export(self.export, stored, report)
        if not needed_vocab <= (vocab := model.config.vocab_size) <= original.vocab:
            raise LoadFailure(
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

    def _explain(self, failure: LoadFailure, links: list[Link]) -> None:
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
