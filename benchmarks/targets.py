"""The scenarios that have a target. Each prints rows of work, ours, comparison and verdict."""

import math
import sys
from pathlib import Path

from benchmarks.bench import Bench, row, verdict
from benchmarks.measuring import CLI, measure, module, size_of
from olmo_hybrid.convert import average, inspect
from olmo_hybrid.parity.options import DEFAULT_LENGTH
from tests.servers.files import FileServer
from tests.servers.hub import HubServer, client_environment

_FEW_FILES = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "sh")


def peer(bench: Bench) -> None:
    step, out = bench.checkpoint("1.36B"), bench.out
    ours, theirs = bench.compare((*CLI, "convert", step, out), module("peer", step, out), rounds=5)
    ratio = theirs.seconds / ours.seconds
    met = ratio >= 10 and ours.peak_mb <= 300
    row("`convert`, 1.36B", ours, f"peer {theirs}: {ratio:.1f}x", verdict("10x, 300 MB", met))
    ours, theirs = bench.compare(
        (*CLI, "convert", step, out, "--parity"), module("peer", step, out, "check"), rounds=5
    )
    ratio = theirs.seconds / ours.seconds
    row(
        "`convert --parity`, 1.36B",
        ours,
        f"peer with its check {theirs}: {ratio:.1f}x",
        verdict("2x, 1.5 GB", ratio >= 2 and ours.peak_mb <= 1500),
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

    _parity_against_floor(bench, "7B", step, 1.1)


def _parity_against_floor(bench: Bench, name: str, step: Path, most: float) -> None:
    export, found = bench.export(step), inspect(step)
    commands = (*CLI, "parity", step, export, "--layerwise"), module("limits", "read", step, export)
    ours, reading = bench.compare(*commands, cold=[step, export])
    rate = float(measure(*module("limits", "matmul", DEFAULT_LENGTH)).output)
    weights = found.active_parameters - found.vocab * found.width
    products = 2 * 2 * weights * DEFAULT_LENGTH / rate
    ratio = ours.seconds / (reading.seconds + products)
    floor = (
        f"reading {reading.seconds:.0f} s + products {products:.0f} s at {rate / 1e9:.0f} "
        f"GFLOP/s: {ratio:.2f}x"
    )
    met = ratio <= most and ours.peak_mb <= 4000
    row(f"`parity --layerwise`, {name}, cold", ours, floor, verdict(f"{most}x, 4 GB", met))


def experts(bench: Bench) -> None:
    step, out = bench.checkpoint("olmo3.5-1B", 64), bench.out
    ours, theirs = bench.compare(
        (*CLI, "convert", step, out), module("peer", step, out, "handed"), rounds=5
    )
    ratio = theirs.seconds / ours.seconds
    row(
        "`convert`, OLMo 3.5 1.05B, 64 ranks",
        ours,
        f"peer, handed the weights, {theirs}: {ratio:.1f}x",
        verdict("12x, 300 MB", ratio >= 12 and ours.peak_mb <= 300),
    )
    bench.clear(step.parent)

    step = bench.checkpoint("olmo3.5-6B", 64)
    ours, limit = bench.compare(
        (*CLI, "convert", step, out), module("limits", "copy", step, out), cold=[step]
    )
    row(
        "`convert`, OLMo 3.5 6.0B, 64 ranks, cold",
        ours,
        f"I/O limit {limit.seconds:.1f} s: {ours.seconds / limit.seconds:.2f}x",
        verdict("300 MB", ours.peak_mb <= 300),
    )
    _parity_against_floor(bench, "OLMo 3.5 6.0B", step, 1.5)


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
        met = per_chunk[-1] <= 1.25 * min(per_chunk) and whole.seconds <= 8 and whole.peak_mb <= 400
        linear = verdict("linear, 8 s, 400 MB, 64 open files", met)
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
    for name, words in {
        "convert": ("convert", "{}/step0", bench.out),
        "convert --parity": ("convert", "{}/step0", bench.out, "--parity"),
        "series": ("series", "{}", bench.out, "--steps", 0),
    }.items():
        with FileServer(step.parent, delay=0.03) as server:
            command = (*CLI, words[0], words[1].format(server.url), *words[2:])
            (ours,) = bench.compare(command, rounds=1)
        ratio = server.sent / needed
        row(
            f"`{name}`, 1.36B with optimizer, URL + 30 ms",
            ours,
            f"{ratio:.3f}x the model's bytes in {len(server.requests):,} requests",
            verdict("1.1x", ratio <= 1.1),
        )


def whole_run(bench: Bench) -> None:
    ends = [bench.checkpoint("narrow", number=number) for number in (0, 1)]
    run, store = bench.folder / "run", bench.folder / "hub"
    for number in range(20):
        average(ends, run / f"step{number}", weights=[number + 1, 20])
    commands = (*CLI, "series", run, bench.out, "--push"), module("stages", run, bench.out)
    for mapping, rate in (("500 Mbit/s", 62.5e6), ("loopback", math.inf)):
        usages = []
        for command in commands:
            bench.clear(store), bench.clear(bench.out), store.mkdir()
            with HubServer(store, rate) as server:
                env = client_environment(server.url, bench.folder / "home")
                usages.append(measure(*command, "bench/run", env=env))
        stages = [float(seconds) for seconds in usages[1].output.split()[-3:]]
        ratio = usages[0].seconds / max(stages)
        alone = "alone: convert {:.0f} s, parity {:.0f} s, push {:.0f} s".format(*stages)
        row(
            f"`series --push`, 20 steps of 0.15B, {mapping}",
            usages[0],
            f"{alone}: {ratio:.2f}x",
            verdict("1.2x", ratio <= 1.2),
        )


def two_models(bench: Bench) -> None:
    a, b = (bench.checkpoint("1.36B", number=number) for number in (0, 1))
    exports, out = [bench.export(a), bench.export(b)], bench.out
    for name, command, places in (
        ("`diff`, two 1.36B steps", "diff", [a, b]),
        ("`diff`, a step and an export", "diff", [a, exports[1]]),
        ("`diff`, two exports", "diff", exports),
        ("`average`, two 1.36B steps", "average", [a, b]),
    ):
        words = (*CLI, command, *places, *[out] * (command == "average"))
        ours, plain = bench.compare(words, (*CLI, "convert", a, out), rounds=5)
        ratio = (ours.seconds / size_of(*places)) / (plain.seconds / size_of(a))
        met = ratio <= 1.5 and ours.peak_mb <= 300
        row(name, ours, f"{ratio:.2f}x `convert` per byte read", verdict("1.5x, 300 MB", met))
    small = bench.checkpoint("narrow", 64)
    (ours,) = bench.compare((*CLI, "average", *[small] * 32, out), rounds=1)
    row("`average`, 32 steps of 0.15B, 64 ranks", ours, "", verdict("300 MB", ours.peak_mb <= 300))


def windows(bench: Bench) -> None:
    export = bench.export(step := bench.checkpoint("sliding"))
    lengths = (4096, 16_384, 131_072)
    short, middle, long = bench.compare(
        *((*CLI, "parity", step, export, "--length", length) for length in lengths), rounds=1
    )
    row(
        "`parity`, tiny with windows, 131,072 tokens",
        long,
        f"16,384 tokens {middle}; 4,096 tokens {short}",
        verdict("memory linear", long.peak_mb <= 8 * middle.peak_mb),
    )


def generation(bench: Bench) -> None:
    export = bench.export(bench.checkpoint("olmo3.5-narrow"))
    env = {"HF_HOME": str(bench.folder / "home")}
    ours, theirs = (
        [
            1000 * float(s)
            for s in measure(
                *module("generation", side, export, 256, 1024, 4096), env=env
            ).output.split()[-3:]
        ]
        for side in ("ours", "peer")
    )
    row(
        "A token from the bundled OLMo 3.5, after 256, 1,024 and 4,096",
        "{:.1f}, {:.1f} and {:.1f} ms".format(*ours),
        "OLMo-core's class {:,.0f}, {:,.0f} and {:,.0f} ms".format(*theirs),
        verdict("nearly flat", ours[-1] <= 1.3 * ours[0]),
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
        return (*CLI, "parity", step, step.with_name("step0-hf"), "--length", length)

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
