"""`average`: the mean of native checkpoints, as a native checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.formats.dcp_writer import DcpWriter
from olmo_hybrid.checkpoint.formats.tensors import Shape, reshaped
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import Checkpoint, require_shapes
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.documents import to_json
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.staging import AtomicOutputDir, write_documents
from olmo_hybrid.convert.architecture.writer import arranged
from olmo_hybrid.convert.export import licence_files
from olmo_hybrid.convert.hf.files import GENERATION
from olmo_hybrid.convert.metadata import provenance as origins
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_settings import plan_generation_settings
from olmo_hybrid.convert.native.ingredients import Ingredient
from olmo_hybrid.convert.native.opening import BORROWED_KEY, open_source
from olmo_hybrid.convert.options import AverageOptions
from olmo_hybrid.convert.weights.mapping import source_shapes
from olmo_hybrid.convert.weights.similarity import RelatednessCheck
from olmo_hybrid.convert.weights.sums import FLOAT32, Term, add_terms

# The steps of one pass have their indexes in memory together. A pass costs one more write.
_CHUNKS_IN_A_PASS = 60_000
_STEPS_IN_A_PASS = 16
_EMBEDDINGS, _HEAD = "embeddings.weight", "lm_head.w_out.weight"


@dataclass(frozen=True)
class Average:
    ingredients: list[dict[str, Any]]
    """Each has a `name`, its share as `weight`, and its `identity`."""
    parameters: int
    nbytes: int
    files: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@keyword_options(AverageOptions)
def average(steps: Sequence[Location], out: Location, options: AverageOptions) -> Average:
    """Write the mean of the steps in float32, or raise `Refusal`. `weights` need not sum to 1."""
    weights, config, overwrite, progress = (
        options.weights,
        options.config,
        options.overwrite,
        options.progress,
    )
    if isinstance(steps, str) or len(steps) < 2:
        raise Refusal(
            "missing_option",
            "average takes two or more steps and then OUT.",
            "Add the missing one.",
        )
    scales = _scales(weights, len(steps))
    first = Ingredient(open_source(steps[0], config))
    shapes, tied = source_shapes(first.mappings), first.support.architecture.tie_word_embeddings
    places, inputs = [str(first.checkpoint.step)], first.checkpoint.local_paths
    notes = list(first.checkpoint.notes)
    for step in steps[1:]:
        (other := Ingredient(open_source(step, config))).require_like(first)
        places.append(str(other.checkpoint.step))
        inputs += other.checkpoint.local_paths
        notes += [note for note in other.checkpoint.notes if note not in notes]
    destination = AtomicOutputDir(out, "average", overwrite=overwrite, inputs=inputs)
    documents, sink = _documents(first, notes), DcpWriter(shapes, FLOAT32)
    del first, other

    ingredients: list[dict[str, Any]] = [
        {"name": name, "weight": scale / sum(scales)}
        for name, scale in zip(_short_names(places), scales, strict=True)
    ]
    files, nbytes = [*sink.files, *documents], sink.nbytes + sum(map(len, documents.values()))
    with destination.staged(files, nbytes, {"ingredients": ingredients}) as folder:
        sink.create(folder)
        used = [index for index, scale in enumerate(scales) if scale]
        relatedness = RelatednessCheck()

        def add_some(done: int) -> int:
            """One pass. Gives how many steps it added."""
            opened: list[Checkpoint] = []
            terms, chunks = [], 0
            for index in used[done : done + _STEPS_IN_A_PASS]:
                opened.append(checkpoint := open_source(steps[index], config))
                checkpoint.check_files()
                ingredients[index]["identity"] = checkpoint.identity
                terms.append(_term(checkpoint, scales[index], shapes, tied=tied))
                chunks += (own := sum(len(t.chunks) for t in checkpoint.tensors.values()))
                if chunks + own > _CHUNKS_IN_A_PASS:
                    break

            def show(part: float) -> None:
                if progress:
                    progress("Averaging", int(1000 * (done + part * len(terms))), 1000 * len(used))

            divisor = sum(scales) if done + len(terms) == len(used) else 1
            add_terms(terms, sink, is_first=not done, divisor=divisor, on_done=show)
            for index, term in zip(used[done:], terms, strict=False):
                name, identity = ingredients[index]["name"], ingredients[index]["identity"]
                notes.extend(relatedness.warnings(name, identity, term.tensors))
            for checkpoint in opened:
                checkpoint.check_files()
            return len(terms)

        added = 0
        while added < len(used):
            added += add_some(added)
        sink.finish()
        write_documents(folder, documents)
    counted = (shape for name, shape in shapes.items() if not (tied and name == _HEAD))
    return Average(
        ingredients, sum(map(math.prod, counted)), nbytes, sorted(files), notes + destination.notes
    )


def _scales(weights: Sequence[float | str], count: int) -> list[float]:
    """With the largest at 1, so that equal weights cost no rounding."""
    given = [weights] if isinstance(weights, str) else weights
    words = ",".join(map(str, given)).replace(",", " ").split() or ["1"] * count
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        numbers = []
    if len(numbers) != count or not (all(0 <= n < math.inf for n in numbers) and any(numbers)):
        raise Refusal(
            "invalid_option",
            f"--weights has '{shorten(', '.join(words))}'.",
            f"Give {count} numbers, one for each step, none negative and not all zero, like 0.25,0.75.",
        )
    return [number / max(numbers) for number in numbers]


def _term(checkpoint: Checkpoint, weight: float, shapes: dict[str, Shape], *, tied: bool) -> Term:
    try:
        tensors = require_shapes(checkpoint.tensors, shapes, optional=[_HEAD] * tied)
    except Refusal as refusal:
        raise Refusal(
            refusal.code, f"In {checkpoint.step}: {refusal.cause}", refusal.next_step
        ) from None
    shaped = {n: reshaped(tensors.get(n) or tensors[_EMBEDDINGS], s) for n, s in shapes.items()}
    return Term(str(checkpoint.step), weight, shaped)


def _short_names(places: list[str]) -> list[str]:
    """Return as much of each path as tells them apart. A receipt keeps only the last part."""
    paths = [place.replace("\\", "/").split("/") for place in places]
    depth = 1
    while len({tuple(path[-depth:]) for path in paths}) < len(set(map(tuple, paths))):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _documents(first: Ingredient, notes: list[str]) -> dict[str, bytes]:
    """The first step's config, in today's schema, with its tokenizer and licence."""
    checkpoint, arch, origin = first.checkpoint, first.support.architecture, first.lineage.origin
    model = dict(checkpoint.model)
    nicknames = (layer.mixer.nickname for layer in arch.layers)
    model |= arranged(list(zip(nicknames, model.pop("blocks"), strict=True)))
    experiment = checkpoint.experiment | {"model": model}
    if origin:
        experiment[origins.KEY] = origin.to_record()
    if checkpoint.base:
        experiment[BORROWED_KEY] = {
            "preset": checkpoint.base.preset,
            "base_tokenizer": checkpoint.has_base_tokenizer,
        }
    files = licence_files(first.lineage, notes)
    if tokenizer := first.tokenizer:
        files |= tokenizer.files(
            plan_generation_settings(
                checkpoint, arch.vocab_size, None, ExportMetadata(origin=origin)
            ).length
        )
        if tokenizer.stop_ids:
            files[GENERATION] = to_json({origins.EOS: tokenizer.stop_ids})
    documents = {f"tokenizer/{name}": data for name, data in files.items()}
    return documents | {CONFIG: to_json(experiment)}
