"""The scenarios that have a target. Each prints rows of work, ours, comparison and verdict."""

import math
import sys
from pathlib import Path

from olmo_hybrid.convert import convert, inspect
from olmo_hybrid.parity.options import DEFAULT_LENGTH
from tests.servers.files import FileServer

from .bench import Bench, row, verdict
from .measuring import CLI, measure, module, size_of

_FEW_FILES = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "sh")


def peer(bench: Bench) -> None:
    step, out = bench.checkpoint("1.36B"), bench.out
    ours, theirs = bench.compare((*CLI, "convert", step, out), module("peer", step, out), rounds=5)
    ratio = theirs.seconds / ours.seconds
    met = ratio >= 8 and ours.peak_mb <= 300
    row("`convert`, 1.36B", ours, f"peer {theirs}: {ratio:.1f}x", verdict("8x, 300 MB", met))
    ours, theirs = bench.compare(
        (*CLI, "convert", step, out, "--parity"), module("peer", step, out, "check")
    )
    met = ours.seconds < theirs.seconds and 3 * ours.peak_mb <= theirs.peak_mb
    row(
        "`convert --parity`, 1.36B",
        ours,
        f"peer with its check {theirs}",
        verdict("faster, a third", met),
    )


def full_size(bench: Bench) -> None:
    step, out = bench.checkpoint("7B"), bench.out
    ours, limit = bench.compare(
        (*CLI, "convert", step, out), module("limits", "copy", step, out), cold=[step]
    )
    ratio = ours.seconds / limit.seconds
    met = ratio <= 1.3 and ours.peak_mb <= 300
    row(
        "`convert`, 7B, cold",
        ours,
        f"I/O limit {limit.seconds:.1f} s: {ratio:.2f}x",
        verdict("1.3x, 300 MB", met),
    )

    quick = {
        "--help": ("--help",),
        "inspect": ("inspect", step),
        "--dry-run": ("convert", step, out, "--dry-run"),
    }
    importing = (sys.executable, "-c", "from olmo_core.nn.hf import convert_checkpoint_to_hf")
    *usages, imported = bench.compare(
        *((*CLI, *words) for words in quick.values()), importing, rounds=5
    )
    for name, usage in zip(quick, usages, strict=True):
        met = 5 * usage.seconds < imported.seconds
        row(
            f"`{name}`, 7B",
            usage,
            f"peer's import {imported.seconds:.1f} s",
            verdict("a fifth", met),
        )

    export = bench.export(step)
    commands = (*CLI, "parity", step, export, "--layerwise"), module("limits", "read", step, export)
    ours, reading = bench.compare(*commands, rounds=1, cold=[step, export])
    rate = float(measure(*module("limits", "matmul", DEFAULT_LENGTH)).output)
    tensors = convert(step, out, dry_run=True).tensors
    weights = sum(math.prod(shape) for name, shape in tensors.items() if "embed" not in name)
    products = 2 * 2 * weights * DEFAULT_LENGTH / rate
    ratio = ours.seconds / (reading.seconds + products)
    floor = (
        f"reading {reading.seconds:.0f} s + products {products:.0f} s at {rate / 1e9:.0f} "
        f"GFLOP/s: {ratio:.2f}x"
    )
    met = ratio <= 2 and ours.anonymous_mb <= 4000
    row(
        "`parity --layerwise`, 7B, cold",
        f"{ours} ({ours.anonymous_mb:,.0f} anonymous)",
        floor,
        verdict("2x, 4 GB", met),
    )


def experts(bench: Bench) -> None:
    step, out = bench.checkpoint("olmo3.5-6B", 64), bench.out
    ours, limit = bench.compare(
        (*CLI, "convert", step, out), module("limits", "copy", step, out), rounds=1, cold=[step]
    )
    row(
        "`convert`, OLMo 3.5 6.0B, 64 ranks, cold",
        ours,
        f"I/O limit {limit.seconds:.1f} s: {ours.seconds / limit.seconds:.2f}x",
        verdict("300 MB", ours.peak_mb <= 300),
    )
    export = bench.export(step)
    (ours,) = bench.compare((*CLI, "parity", step, export), rounds=1, cold=[step, export])
    row("`parity`, the same", ours, "", verdict("4 GB", ours.peak_mb <= 4000))


def many_ranks(bench: Bench) -> None:
    per_chunk = []
    for ranks in (8, 64, 512):
        step = bench.checkpoint("narrow", ranks, optimizer=True)
        command = (*_FEW_FILES, *CLI, "convert", step, bench.out)
        whole, planning = bench.compare(command, (*command, "--dry-run"))
        chunks = 3 * inspect(step).chunks
        per_chunk.append(planning.seconds / chunks)
        plan = (
            f"planning {planning.seconds:.2f} s for {chunks:,} chunks, "
            f"{1e6 * per_chunk[-1]:.0f} µs each"
        )
        linear = verdict("linear, 64 open files", per_chunk[-1] <= 1.25 * min(per_chunk))
        row(
            f"`convert`, 0.15B with optimizer, {ranks} ranks",
            whole,
            plan,
            linear if ranks == 512 else "",
        )
        bench.clear(step.parent)


def remote(bench: Bench) -> None:
    step = bench.checkpoint("1.36B", optimizer=True)
    needed = inspect(step).nbytes
    with FileServer(step.parent, delay=0.03) as server:
        (ours,) = bench.compare((*CLI, "convert", f"{server.url}/step0", bench.out), rounds=1)
    ratio = server.sent / needed
    fetched = (
        f"{ratio:.3f}x the model's bytes in {len(server.requests):,} requests, "
        f"{server.most_active} at once"
    )
    met = ratio <= 1.1 and server.most_active > 1
    row(
        "`convert`, 1.36B with optimizer, URL + 30 ms",
        ours,
        fetched,
        verdict("1.1x, overlapping", met),
    )


def rearranged(bench: Bench) -> None:
    plain, out = bench.checkpoint("1.36B"), bench.out
    export = bench.export(plain)

    def against_plain(work: str, command: tuple[object, ...], native: Path) -> None:
        ours, baseline = bench.compare(command, (*CLI, "convert", plain, out), rounds=5)
        size = size_of(native)
        ratio = (ours.seconds / size) / (baseline.seconds / size_of(plain))
        met = ratio <= 2 and ours.peak_mb <= 500
        row(
            f"{work} ({size / 1e9:.1f} GB)",
            ours,
            f"{ratio:.2f}x plain `convert` per byte",
            verdict("2x, 500 MB", met),
        )

    against_plain("`import`, 1.36B", (*CLI, "import", export, out), plain)
    bench.clear(export)
    for shape in ("permuted", "transposed"):
        step = bench.checkpoint(shape)
        against_plain(f"`convert`, {shape}", (*CLI, "convert", step, out), step)
        bench.clear(step.parent)


def long_input(bench: Bench) -> None:
    def check(step: Path, length: int) -> tuple[object, ...]:
        return (*CLI, "parity", step, step.parent / "export", "--length", length)

    deep, shallow = bench.checkpoint("1.36B"), bench.checkpoint("1.36B-4-layers")
    bench.export(deep), bench.export(shallow)
    short, long, fewer = bench.compare(
        check(deep, 1024), check(deep, 4096), check(shallow, 4096), rounds=1
    )
    ratio = long.seconds / short.seconds
    row(
        "`parity`, 1.36B, 4,096 tokens",
        long,
        f"1,024 tokens {short}: {ratio:.1f}x",
        verdict("about 4x", ratio <= 4.6),
    )
    row(
        "the same with 4 layers of 16",
        fewer,
        "",
        verdict("memory flat in depth", long.peak_mb <= 1.15 * fewer.peak_mb),
    )
