"""A model with the user's own code against the source."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import join_names
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.families.family import HEAD, Family
from olmo_hybrid.convert.hf.files import code_files
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.convert.weights.mapping import WeightMapping, target_shapes
from olmo_hybrid.parity.checks.files import check_files
from olmo_hybrid.parity.checks.generation import decoded_run
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.precision import check_precision
from olmo_hybrid.parity.checks.tokenizer import check_tokenizer
from olmo_hybrid.parity.checks.usage import check_usage
from olmo_hybrid.parity.checks.weights import precisions
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.diagnosis.inside import Examiner
from olmo_hybrid.parity.examination import Examination
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.findings import Finding, Measured, Note, Outcome, Ran, Unchecked
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.pairings.original import require_same_sizes, require_vocab, source_side
from olmo_hybrid.parity.runners.base import Batch, run_layers
from olmo_hybrid.parity.runners.lazy import LazyWeights
from olmo_hybrid.parity.runners.port.loading import CLASS_KEY, load_port
from olmo_hybrid.parity.runners.port.modules import find_modules
from olmo_hybrid.parity.runners.port.runner import PortRunner
from olmo_hybrid.parity.source import Source

Dtypes = tuple[dict[str, np.dtype], np.dtype]


def against_port_folder(
    port: HfFolder, source: Source, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    yield from (Ran("files"), *check_files(port, trusted=True), *check_usage(port, source.expected))
    try:
        with errors_blame_model("its weights cannot be read"):
            stored = read_model_files(port.folder)
        yield from (Ran("precision"), *check_precision(port, stored))
        model, outcomes = load_port(port, stored)
        code = {"class": port.config["auto_map"][CLASS_KEY], "files": code_files(port.folder)}
        yield from (Measured("code", code), *outcomes)
        family = port.family if isinstance(port, HfModel) else source.family
        yield from _examine(model, family, precisions(stored), source, options, progress)
    except ModelRunError as failure:
        yield Finding("load", failure.layer, "the port", str(failure))
    yield from check_tokenizer(port, source.expected)


def against_model(
    model: Any, source: Source, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    """The model is left as it was found."""
    kind = type(model)
    yield Measured("code", {"class": f"{kind.__module__}.{kind.__qualname__}", "files": []})
    try:
        yield from _examine(model, source.family, _rounded_to(model), source, options, progress)
    except ModelRunError as failure:
        yield Finding("load", failure.layer, "the model", str(failure))


def _examine(
    model: Any,
    family: Family,
    dtypes: Dtypes,
    source: Source,
    options: ParityOptions,
    progress: Progress | None,
) -> Iterator[Outcome]:
    ids, mappings, arch = (
        torch.tensor([source.input_ids]),
        source.mappings(family),
        source.architecture,
    )
    yield from (Measured("length", ids.numel()), Measured("dtype", dtypes[1].name))
    modules = find_modules(model, options.module_names)
    original = source_side(source, mappings, *dtypes, options)
    if modules.layers:
        require_same_sizes(original, len(modules.layers), original.hidden_size)
    known, unknown = _known_weights(model, family, mappings, original.num_layers)
    weights = LazyWeights(known, lambda name: known[name].to(options.device, torch.float32))
    side, routings = PortRunner(model, modules, weights), [None] * original.num_layers
    if any(part.idle_parameters(arch.hidden_size) for part in arch.every_part):
        routings = [output.routing for _, output in run_layers(original, ids)]  # type: ignore[misc]

    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        whole = side.record(Batch.from_ids(ids), routings)
        require_vocab(original, whole.vocab_size, source.used_vocab, may_pad=False)
        comparison = Comparison(original, whole, ids, judge := Tolerances(options), isolated=side)
        checked = [mapping for mapping in mappings if mapping.target.name in known]
        own = replace(options, check_weights=options.check_weights and bool(checked))
        Examination(
            comparison,
            checked,
            own,
            outcomes,
            Examiner(judge),
            lambda _: decoded_run(side.decode(routings), ids.numel()),
        ).run(progress)
    yield from outcomes

    absent = sorted({mapping.target.name for mapping in mappings} - known.keys())
    if options.check_weights and (unknown or absent):
        what = join_names(unknown, 3) if unknown else f"whatever holds {join_names(absent, 3)}"
        yield Unchecked(
            f"Weights with names or shapes that are not known were not checked: {what}."
        )
    if not side.calls:
        yield Unchecked("No layers were found, so only the logits were compared.")
    reach = max((part.window or 0 for part in arch.parts(Attention)), default=0)
    if reach >= ids.numel():
        yield Unchecked(
            f"The source has a window of {reach:,} tokens, which this input does not fill. "
            f"Run again with --length {reach + 64}."
        )
    yield Note("Its settings cannot be read, so a fault that shows only in longer input is missed.")


def _known_weights(
    model: Any, family: Family, mappings: list[WeightMapping], depth: int
) -> tuple[dict[str, Tensor], list[str]]:
    """The parameters that have the family's names and shapes, unfused, and the others' names."""
    shapes = target_shapes(mappings)
    fusion, known, unknown = Fusion.of(family, shapes, depth), dict[str, Tensor](), []
    tables = {mappings[0].target.name, mappings[-1].target.name, HEAD}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if sum(sizes := fusion.sizes(name)) == weight.numel():
            pieces = zip(fusion.groups[name], weight.data.reshape(-1).split(sizes), strict=True)
            known |= {part: piece.view(shapes[part]) for part, piece in pieces}
        elif shapes.get(name) == weight.shape or (
            name in tables and weight.shape[1:] == mappings[0].target.shape[1:]
        ):
            known[name] = weight.data
        else:
            unknown.append(name)
    return known, unknown


def _rounded_to(model: Any) -> Dtypes:
    """A model in memory may have been widened since, so its values say what it was stored as."""

    def holds(dtype: str, weight: Tensor) -> bool:
        own = getattr(torch, dtype)
        return weight.dtype == own or torch.equal(weight.to(own).to(weight.dtype), weight)

    weights = dict(model.named_parameters())
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    usual = next((d for d in DTYPES if all(holds(d, w) for w in matrices)), "float32")
    wide = (name for name, w in weights.items() if w.ndim == 1 and not holds(usual, w))
    return dict.fromkeys(wide, DTYPES["float32"]), DTYPES[usual]
