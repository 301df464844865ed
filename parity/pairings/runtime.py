"""An export, run by mlx-lm or vLLM, against its source."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.convert.families.runtime_limits import runtime_limits
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.parity.checks.generation import DECODED_TOKENS, decoded_run
from olmo_hybrid.parity.checks.log_probabilities import check_log_probabilities
from olmo_hybrid.parity.checks.outputs import Tolerances
from olmo_hybrid.parity.checks.routing import TIE
from olmo_hybrid.parity.checks.weights import precisions
from olmo_hybrid.parity.comparison import Comparison
from olmo_hybrid.parity.examination import Examination
from olmo_hybrid.parity.findings import Diagnosis, Finding, Measured, Outcome, Ran
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions
from olmo_hybrid.parity.pairings.original import source_side
from olmo_hybrid.parity.runners.base import ModelRunner
from olmo_hybrid.parity.runners.recording import Recording
from olmo_hybrid.parity.runtimes.process import RuntimeFailure, run_script
from olmo_hybrid.parity.source import Source

_ISOLATED = "isolated/"


def against_runtime(
    export: HfModel, source: Source, options: ParityOptions, progress: Progress | None
) -> Iterator[Outcome]:
    name, (dtypes, usual) = RUNTIMES[str(options.runtime)], precisions(export.tensors())
    yield from (Measured("length", len(source.input_ids)), Measured("dtype", usual.name))
    original = source_side(source, source.mappings(export.family), dtypes, usual, options)
    attention = source.architecture.parts(Attention)
    request = {
        "model": str(export.folder.path),
        "input_ids": source.input_ids,
        "decoded": DECODED_TOKENS,
        "tie": TIE,
        "vocab": export.config.get("vocab_size"),
        "cache_bytes": 8 * len(source.input_ids) * sum(a.kv_heads * a.head_dim for a in attention),
    }
    with TemporaryDirectory(prefix="olmo-hybrid-runtime-") as scratch:
        try:
            check = _check_mlx if options.runtime == "mlx" else _check_vllm
            outcomes = list(check(original, request, Path(scratch), options, progress))
        except RuntimeFailure as failure:
            runtime = {"name": name, "version": failure.version, "dtype": None}
            outcomes = [Measured("runtime", runtime), Finding("load", None, name, str(failure))]
    yield from outcomes
    if findings := [outcome for outcome in outcomes if isinstance(outcome, Finding)]:
        fix = f"Serve it with transformers, or try another release of {name}."
        config = export.family.write(export.family.read(export.config))
        for limit in runtime_limits(config).get(name, []):
            yield Diagnosis(findings[0].layer, "known limit", limit.rstrip("."), fix)


def _check_mlx(
    live: ModelRunner,
    request: dict,
    folder: Path,
    options: ParityOptions,
    progress: Progress | None,
) -> Iterator[Outcome]:
    ids = torch.tensor([request["input_ids"]])
    original = Recording.of(live, ids, progress, "Running the original")
    inputs = {n: v.cpu().contiguous().clone() for n, v in original.outputs.items() if n != "logits"}
    save_file(inputs, folder / "original.safetensors")
    version = run_script(options, folder, request)
    trace = load_file(folder / "trace.safetensors", options.device)
    isolated = {n.removeprefix(_ISOLATED): v for n, v in trace.items() if n.startswith(_ISOLATED)}
    whole, alone = (
        Recording(outputs, [None] * original.num_layers) for outputs in (trace, isolated)
    )
    runtime = {"name": RUNTIMES["mlx"], "version": version, "dtype": "float32"}
    outcomes: list[Outcome] = [Measured("runtime", runtime), Ran("load")]
    Examination(
        Comparison(original, whole, ids, Tolerances(options), isolated=alone),
        [],
        replace(options, check_weights=False, generation=True),
        outcomes,
        generate=lambda _: decoded_run(trace["decoded"], ids.numel()),
    ).run(progress)
    yield from outcomes


def _check_vllm(
    original: ModelRunner,
    request: dict,
    folder: Path,
    options: ParityOptions,
    progress: Progress | None,
) -> Iterator[Outcome]:
    try:
        version = run_script(options, folder, request | {"dtype": (dtype := "float32")})
    except RuntimeFailure as failure:
        if not any(word in str(failure).lower() for word in ("float32", "fp32", "float16", "bf16")):
            raise
        version = run_script(options, folder, request | {"dtype": (dtype := "bfloat16")})
    runtime = {"name": RUNTIMES["vllm"], "version": version, "dtype": dtype}
    yield from (Measured("runtime", runtime), Ran("load"))
    trace = load_file(folder / "trace.safetensors") | {"vocab": torch.tensor(request["vocab"])}
    prompt = len(request["input_ids"])
    yield from check_log_probabilities(
        original, trace, prompt, dtype, Tolerances(options), progress
    )
