"""The `average` command: write the mean of native checkpoints as a native checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import DcpWriter
from olmo_hybrid.checkpoint.formats.tensors import Shape, reshaped
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import require_shapes
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir, write_documents
from olmo_hybrid.convert.architecture.writer import block_pattern_fields
from olmo_hybrid.convert.average_checks import export_mappings, require_same_model
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import plan_generation_settings
from olmo_hybrid.convert.metadata.provenance import EOS, IMPORT_KEY
from olmo_hybrid.convert.native.base_model import NATIVE_EMBEDDINGS, NATIVE_HEAD
from olmo_hybrid.convert.native.opening import BORROWED_KEY
from olmo_hybrid.convert.options import AverageOptions
from olmo_hybrid.convert.source import NativeSource, open_model
from olmo_hybrid.convert.weights.mapping import source_shapes
from olmo_hybrid.convert.weights.similarity import RelatednessCheck
from olmo_hybrid.convert.weights.sums import FLOAT32, Term, add_terms

# Steps are added in passes, and the indexes of a pass's steps are in memory together. Larger
# passes need more memory, and each further pass writes the result once more.
_CHUNKS_IN_A_PASS = 60_000
_STEPS_IN_A_PASS = 16
_PROGRESS_UNITS_PER_STEP = 1000


@dataclass(frozen=True)
class Average:
    """The result of `average`."""

    ingredients: list[dict[str, Any]]
    """For each step, its `name`, its share as `weight`, and its `identity`."""
    parameters: int
    nbytes: int
    files: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` reports."""
        return asdict(self)


@keyword_options(AverageOptions)
def average(steps: Sequence[Location], out: Location, options: AverageOptions) -> Average:
    """Write the weighted mean of native checkpoints in float32. Bad input raises `Refusal`.

    Args:
        steps: Two or more checkpoints of one model, as paths or URLs.
        out: The folder to write.
    """
    if isinstance(steps, str) or len(steps) < 2:
        raise Refusal(
            "missing_option",
            "average takes two or more steps and then OUT.",
            "Add the missing one.",
        )
    scales = _parse_weights(options.weights, len(steps))

    first = open_model(steps[0], only="native", config=options.config)
    shapes = source_shapes(export_mappings(first))
    tied = first.architecture.tie_word_embeddings
    names = [first.name]
    input_paths = first.checkpoint.local_paths
    notes = list(first.checkpoint.notes)
    for step in steps[1:]:
        other = open_model(step, only="native", config=options.config)
        require_same_model(first, other)
        names.append(other.name)
        input_paths += other.checkpoint.local_paths
        notes += [note for note in other.checkpoint.notes if note not in notes]
    destination = AtomicOutputDir(out, "average", overwrite=options.overwrite, inputs=input_paths)
    documents = _documents(first, notes)
    # Free their tokenizers. Each step is opened again in its pass.
    del first, other

    ingredients: list[dict[str, Any]] = [
        {"name": name, "weight": scale / sum(scales)}
        for name, scale in zip(_short_names(names), scales, strict=True)
    ]
    writer = DcpWriter(shapes, FLOAT32)
    files = [*writer.files, *documents]
    nbytes = writer.nbytes + sum(map(len, documents.values()))
    with destination.staged(files, nbytes, {"ingredients": ingredients}) as folder:
        writer.create(folder)
        inputs = [
            _Input(step, scale, ingredient)
            for step, scale, ingredient in zip(steps, scales, ingredients, strict=True)
            if scale
        ]
        relatedness = RelatednessCheck()
        num_added = 0
        while num_added < len(inputs):
            num_added += _add_pass(
                inputs, num_added, writer, shapes, tied, relatedness, notes, options
            )
        writer.finish()
        write_documents(folder, documents)

    parameters = sum(math.prod(shape) for shape in shapes.values())
    if tied:
        parameters -= math.prod(shapes[NATIVE_HEAD])
    return Average(ingredients, parameters, nbytes, sorted(files), notes + destination.notes)


@dataclass(frozen=True)
class _Input:
    """One checkpoint to average. It has not been opened."""

    location: Location
    scale: float
    ingredient: dict[str, Any]
    """Its entry in `Average.ingredients`, which gets its `identity` when it is opened."""


def _add_pass(
    inputs: list[_Input],
    num_added: int,
    writer: DcpWriter,
    shapes: dict[str, Shape],
    tied: bool,
    relatedness: RelatednessCheck,
    notes: list[str],
    options: AverageOptions,
) -> int:
    """Add as many of the remaining inputs to the sum as fit in memory, and return how many."""
    opened = []
    terms = []
    total_chunks = 0
    for item in inputs[num_added : num_added + _STEPS_IN_A_PASS]:
        step = open_model(item.location, only="native", config=options.config)
        step.check_unchanged()
        item.ingredient["identity"] = step.checkpoint.identity
        opened.append(step)
        terms.append(_term(step, item.scale, shapes, tied=tied))
        num_chunks = sum(len(tensor.chunks) for tensor in step.tensors.values())
        total_chunks += num_chunks
        # The next step probably has as many chunks as this one.
        if total_chunks + num_chunks > _CHUNKS_IN_A_PASS:
            break

    def on_progress(done: int, total: int) -> None:
        if options.progress:
            steps_done = num_added + done / total * len(terms)
            units_done = int(_PROGRESS_UNITS_PER_STEP * steps_done)
            options.progress("Averaging", units_done, _PROGRESS_UNITS_PER_STEP * len(inputs))

    is_last = num_added + len(terms) == len(inputs)
    divisor = sum(item.scale for item in inputs) if is_last else 1
    add_terms(terms, writer, is_first=num_added == 0, divisor=divisor, on_progress=on_progress)

    for item, term in zip(inputs[num_added:], terms, strict=False):
        ingredient = item.ingredient
        notes += relatedness.warnings(ingredient["name"], ingredient["identity"], term.tensors)
    for step in opened:
        step.check_unchanged()
    return len(terms)


def _parse_weights(weights: Sequence[float | str], num_steps: int) -> list[float]:
    """Return each step's weight, scaled so that the largest is 1 and equal ones need no rounding.

    An item of `weights` may be text with several numbers, as in "1,3".
    """
    items = [weights] if isinstance(weights, str) else weights
    words = [word for item in items for word in str(item).replace(",", " ").split()]
    if not words:
        return [1.0] * num_steps
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        numbers = []
    in_range = all(0 <= number < math.inf for number in numbers)
    if len(numbers) != num_steps or not in_range or not any(numbers):
        raise Refusal(
            "invalid_option",
            f"--weights has '{shorten(', '.join(words))}'.",
            f"Give {num_steps} numbers, one for each step, none negative and not all zero, "
            "like 0.25,0.75.",
        )
    return [number / max(numbers) for number in numbers]


def _term(step: NativeSource, scale: float, shapes: dict[str, Shape], *, tied: bool) -> Term:
    """Return a step's tensors in the shapes of the sum, or refuse if they do not fit."""
    try:
        stored = require_shapes(step.tensors, shapes, [NATIVE_HEAD] if tied else [])
    except Refusal as refusal:
        raise Refusal(refusal.code, f"In {step.name}: {refusal.cause}", refusal.next_step) from None
    # A tied head need not be stored.
    stored = {NATIVE_HEAD: stored[NATIVE_EMBEDDINGS]} | stored
    tensors = {name: reshaped(stored[name], shape) for name, shape in shapes.items()}
    return Term(step.name, scale, tensors)


def _short_names(locations: list[str]) -> list[str]:
    """Return the last parts of each path, as many as are needed to tell the paths apart."""
    paths = [tuple(location.replace("\\", "/").split("/")) for location in locations]
    num_parts = 1
    while len({path[-num_parts:] for path in paths}) < len(set(paths)):
        num_parts += 1
    return ["/".join(path[-num_parts:]) for path in paths]


def _documents(first: NativeSource, notes: list[str]) -> dict[str, bytes]:
    """Return the first step's config in the current schema, with its tokenizer and license."""
    checkpoint = first.checkpoint
    architecture = first.architecture
    origin = first.lineage.origin

    model = dict(checkpoint.model)
    blocks = model.pop("blocks")
    block_names = [layer.block_name for layer in architecture.layers]
    model |= block_pattern_fields(list(zip(block_names, blocks, strict=True)))
    experiment = checkpoint.experiment | {"model": model}
    if origin:
        experiment[IMPORT_KEY] = origin.to_record()
    if checkpoint.base:
        experiment[BORROWED_KEY] = {
            "preset": checkpoint.base.preset,
            "base_tokenizer": checkpoint.has_base_tokenizer,
        }

    files = first.lineage.license_files(notes)
    if first.tokenizer:
        metadata = ExportMetadata(origin=origin)
        settings = plan_generation_settings(checkpoint, architecture.vocab_size, None, metadata)
        files |= first.tokenizer.files(settings.length)
        if first.tokenizer.stop_ids:
            files[GENERATION] = to_json({EOS: first.tokenizer.stop_ids})
    documents = {f"tokenizer/{name}": data for name, data in files.items()}
    return documents | {CONFIG: to_json(experiment)}
