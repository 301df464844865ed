"""The scenarios that have a target.

Each prints table rows with four cells: the work, our measurement, the baseline and the verdict.
"""

import math
import sys
from pathlib import Path

from benchmarks.harness import (
    Command,
    Workspace,
    cli,
    delete,
    measure,
    print_row,
    script,
    size_of,
    verdict,
)
from olmo_hybrid.convert import average, inspect
from olmo_hybrid.parity.options import DEFAULT_LENGTH
from tests.servers.files import FileServer
from tests.servers.hub import HubServer, client_environment

_WITH_64_OPEN_FILES = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "sh")


def against_olmo_core(workspace: Workspace) -> None:
    """Compare `convert` with OLMo-core's converter (the peer), with and without their checks."""
    step = workspace.checkpoint("1.36B")
    out = workspace.out

    ours, peer = workspace.compare(cli("convert", step, out), script("peer", step, out), rounds=5)
    speedup = peer.seconds / ours.seconds
    print_row(
        "`convert`, 1.36B",
        ours,
        f"peer {peer}: {speedup:.1f}x",
        verdict("10x, 300 MB", speedup >= 10 and ours.peak_mb <= 300),
    )

    ours, peer = workspace.compare(
        cli("convert", step, out, "--parity"), script("peer", step, out, "check"), rounds=5
    )
    speedup = peer.seconds / ours.seconds
    print_row(
        "`convert --parity`, 1.36B",
        ours,
        f"peer with its check {peer}: {speedup:.1f}x",
        verdict("2x, 1.5 GB", speedup >= 2 and ours.peak_mb <= 1500),
    )


def full_size(workspace: Workspace) -> None:
    """Measure `convert`, the start-up time and `parity` on the 7B."""
    step = workspace.checkpoint("7B")
    out = workspace.out

    ours, copying = workspace.compare(
        cli("convert", step, out), script("limits", "copy", step, out), cold=[step]
    )
    ratio = ours.seconds / copying.seconds
    print_row(
        "`convert`, 7B, cold",
        ours,
        f"I/O limit {copying.seconds:.1f} s: {ratio:.2f}x",
        verdict("1.3x, 300 MB", ratio <= 1.3 and ours.peak_mb <= 300),
    )

    quick_commands = {
        "--help": cli("--help"),
        "inspect": cli("inspect", step),
        "--dry-run": cli("convert", step, out, "--dry-run"),
    }
    import_peer = (sys.executable, "-c", "from olmo_core.nn.hf import convert_checkpoint_to_hf")
    measurements = workspace.compare(*quick_commands.values(), import_peer, rounds=5)
    importing = measurements.pop()
    for name, ours in zip(quick_commands, measurements, strict=True):
        print_row(
            f"`{name}`, 7B",
            ours,
            f"peer's import {importing.seconds:.1f} s",
            verdict("a fifth", 5 * ours.seconds < importing.seconds),
        )

    _parity_against_floor(workspace, "7B", step, max_ratio=1.1)


def _parity_against_floor(workspace: Workspace, name: str, step: Path, max_ratio: float) -> None:
    """Compare `parity` with its floor: reading both models, plus their matrix products."""
    export = workspace.export(step)
    ours, reading = workspace.compare(
        cli("parity", step, export, "--layerwise"),
        script("limits", "read", step, export),
        cold=[step, export],
    )
    flops_per_second = measure(script("limits", "matmul", DEFAULT_LENGTH)).last_numbers(1)[0]
    model = inspect(step)
    # The embedding is a lookup. Every other weight costs two operations a token, in two models.
    multiplied_weights = model.active_parameters - model.vocab * model.width
    matmul_seconds = 2 * 2 * multiplied_weights * DEFAULT_LENGTH / flops_per_second
    ratio = ours.seconds / (reading.seconds + matmul_seconds)
    print_row(
        f"`parity --layerwise`, {name}, cold",
        ours,
        f"reading {reading.seconds:.0f} s + products {matmul_seconds:.0f} s at "
        f"{flops_per_second / 1e9:.0f} GFLOP/s: {ratio:.2f}x",
        verdict(f"{max_ratio}x, 4 GB", ratio <= max_ratio and ours.peak_mb <= 4000),
    )


def experts(workspace: Workspace) -> None:
    """Measure `convert` and `parity` on OLMo 3.5, which is a mixture of experts."""
    out = workspace.out

    step = workspace.checkpoint("olmo3.5-1B", ranks=64)
    ours, peer = workspace.compare(
        cli("convert", step, out), script("peer", step, out, "preloaded"), rounds=5
    )
    speedup = peer.seconds / ours.seconds
    print_row(
        "`convert`, OLMo 3.5 1.05B, 64 ranks",
        ours,
        f"peer, given the weights, {peer}: {speedup:.1f}x",
        verdict("12x, 300 MB", speedup >= 12 and ours.peak_mb <= 300),
    )
    delete(step.parent)

    step = workspace.checkpoint("olmo3.5-6B", ranks=64)
    ours, copying = workspace.compare(
        cli("convert", step, out), script("limits", "copy", step, out), cold=[step]
    )
    print_row(
        "`convert`, OLMo 3.5 6.0B, 64 ranks, cold",
        ours,
        f"I/O limit {copying.seconds:.1f} s: {ours.seconds / copying.seconds:.2f}x",
        verdict("300 MB", ours.peak_mb <= 300),
    )
    _parity_against_floor(workspace, "OLMo 3.5 6.0B", step, max_ratio=1.5)


def many_ranks(workspace: Workspace) -> None:
    """Check that the time to plan a conversion is linear in the number of chunks."""
    seconds_per_chunk = []
    for ranks in (8, 64, 512):
        step = workspace.checkpoint("narrow", ranks, optimizer=True)
        command = (*_WITH_64_OPEN_FILES, *cli("convert", step, workspace.out))
        ours, planning = workspace.compare(command, (*command, "--dry-run"))
        # The index lists each weight and its two Adam moments.
        chunks = 3 * inspect(step).chunks
        seconds_per_chunk.append(planning.seconds / chunks)

        target = ""
        if ranks == 512:
            is_linear = seconds_per_chunk[-1] <= 1.25 * min(seconds_per_chunk)
            met = is_linear and ours.seconds <= 8 and ours.peak_mb <= 400
            target = verdict("linear, 8 s, 400 MB, 64 open files", met)
        print_row(
            f"`convert`, 0.15B with optimizer, {ranks} ranks",
            ours,
            f"planning {planning.seconds:.2f} s for {chunks:,} chunks, "
            f"{1e6 * seconds_per_chunk[-1]:.0f} µs each",
            target,
        )
        delete(step.parent)


def remote(workspace: Workspace) -> None:
    """Count the bytes that are downloaded when the checkpoint is at a URL."""
    step = workspace.checkpoint("1.36B", optimizer=True)
    model_bytes = inspect(step).nbytes
    cases = [
        ("convert", "convert", "/step0", []),
        ("convert --parity", "convert", "/step0", ["--parity"]),
        ("series", "series", "", ["--steps", "0"]),
    ]
    for name, subcommand, url_path, flags in cases:
        with FileServer(step.parent, delay=0.03) as server:
            command = cli(subcommand, server.url + url_path, workspace.out, *flags)
            ours = workspace.compare(command, rounds=1)[0]
        ratio = server.sent / model_bytes
        print_row(
            f"`{name}`, 1.36B with optimizer, URL + 30 ms",
            ours,
            f"{ratio:.3f}x the model's bytes in {len(server.requests):,} requests",
            verdict("1.1x", ratio <= 1.1),
        )


def whole_run(workspace: Workspace) -> None:
    """Compare `series` with the slowest of its three stages, which it runs at the same time."""
    first = workspace.checkpoint("narrow", step_number=0)
    second = workspace.checkpoint("narrow", step_number=1)
    run = workspace.folder / "run"
    hub_storage = workspace.folder / "hub"
    for number in range(20):
        average([first, second], run / f"step{number}", weights=[number + 1, 20])

    commands = [
        cli("series", run, workspace.out, "--push", "bench/run"),
        script("stages", run, workspace.out, "bench/run"),
    ]
    for network, bytes_per_second in (("500 Mbit/s", 62.5e6), ("loopback", math.inf)):
        measurements = []
        for command in commands:
            delete(workspace.out)
            delete(hub_storage)
            hub_storage.mkdir()
            with HubServer(hub_storage, bytes_per_second) as server:
                env = client_environment(server.url, workspace.folder / "home")
                measurements.append(measure(command, env=env))
        ours, one_by_one = measurements
        stage_seconds = one_by_one.last_numbers(3)
        ratio = ours.seconds / max(stage_seconds)
        stages = "alone: convert {:.0f} s, parity {:.0f} s, push {:.0f} s".format(*stage_seconds)
        print_row(
            f"`series --push`, 20 steps of 0.15B, {network}",
            ours,
            f"{stages}: {ratio:.2f}x",
            verdict("1.2x", ratio <= 1.2),
        )


def two_models(workspace: Workspace) -> None:
    """Compare `diff` and `average` with `convert`, for each byte that they read."""
    first = workspace.checkpoint("1.36B", step_number=0)
    second = workspace.checkpoint("1.36B", step_number=1)
    first_export = workspace.export(first)
    second_export = workspace.export(second)
    out = workspace.out
    cases = [
        ("`diff`, two 1.36B steps", "diff", [first, second], []),
        ("`diff`, a step and an export", "diff", [first, second_export], []),
        ("`diff`, two exports", "diff", [first_export, second_export], []),
        ("`average`, two 1.36B steps", "average", [first, second], [out]),
    ]
    for name, subcommand, inputs, outputs in cases:
        ours, converting = workspace.compare(
            cli(subcommand, *inputs, *outputs), cli("convert", first, out), rounds=5
        )
        ratio = (ours.seconds / size_of(*inputs)) / (converting.seconds / size_of(first))
        print_row(
            name,
            ours,
            f"{ratio:.2f}x `convert` per byte read",
            verdict("1.5x, 300 MB", ratio <= 1.5 and ours.peak_mb <= 300),
        )

    steps = [workspace.checkpoint("narrow", ranks=64)] * 32
    ours = workspace.compare(cli("average", *steps, out), rounds=1)[0]
    print_row(
        "`average`, 32 steps of 0.15B, 64 ranks", ours, "", verdict("300 MB", ours.peak_mb <= 300)
    )


def sliding_windows(workspace: Workspace) -> None:
    """Check that `parity`'s memory is linear in the length for sliding-window attention."""
    step = workspace.checkpoint("sliding")
    export = workspace.export(step)
    short, medium, long = workspace.compare(
        cli("parity", step, export, "--length", 4096),
        cli("parity", step, export, "--length", 16_384),
        cli("parity", step, export, "--length", 131_072),
        rounds=1,
    )
    print_row(
        "`parity`, tiny with windows, 131,072 tokens",
        long,
        f"16,384 tokens {medium}; 4,096 tokens {short}",
        verdict("memory linear", long.peak_mb <= 8 * medium.peak_mb),
    )


def generation(workspace: Workspace) -> None:
    """Compare the time for one more token in our OLMo 3.5 class and in OLMo-core's."""
    export = workspace.export(workspace.checkpoint("olmo3.5-narrow"))
    env = {"HF_HOME": str(workspace.folder / "home")}

    def milliseconds_per_token(implementation: str) -> list[float]:
        command = script("generation", implementation, export, 256, 1024, 4096)
        return [1000 * seconds for seconds in measure(command, env=env).last_numbers(3)]

    ours = milliseconds_per_token("ours")
    peer = milliseconds_per_token("peer")
    print_row(
        "A token from the bundled OLMo 3.5, after 256, 1,024 and 4,096",
        "{:.1f}, {:.1f} and {:.1f} ms".format(*ours),
        "OLMo-core's class {:,.0f}, {:,.0f} and {:,.0f} ms".format(*peer),
        verdict("nearly flat", ours[-1] <= 1.3 * ours[0]),
    )


def rearranged_weights(workspace: Workspace) -> None:
    """Compare `import`, and conversions that permute or transpose, with a plain `convert`."""
    plain = workspace.checkpoint("1.36B")
    export = workspace.export(plain)
    out = workspace.out

    def compare_with_plain(name: str, command: Command, native_bytes: int) -> None:
        ours, baseline = workspace.compare(command, cli("convert", plain, out), rounds=5)
        ratio = (ours.seconds / native_bytes) / (baseline.seconds / size_of(plain))
        print_row(
            f"{name} ({native_bytes / 1e9:.1f} GB)",
            ours,
            f"{ratio:.2f}x plain `convert` per byte",
            verdict("2x, 500 MB", ratio <= 2 and ours.peak_mb <= 500),
        )

    compare_with_plain("`import`, 1.36B", cli("import", export, out), size_of(plain))
    delete(export)
    for shape in ("permuted", "transposed"):
        step = workspace.checkpoint(shape)
        compare_with_plain(f"`convert`, {shape}", cli("convert", step, out), size_of(step))
        delete(step.parent)


def long_input(workspace: Workspace) -> None:
    """Check how `parity`'s time grows with the length, and its memory with the layers."""
    deep = workspace.checkpoint("1.36B")
    shallow = workspace.checkpoint("1.36B-4-layers")
    deep_export = workspace.export(deep)
    shallow_export = workspace.export(shallow)
    short, long, fewer_layers = workspace.compare(
        cli("parity", deep, deep_export, "--length", 1024),
        cli("parity", deep, deep_export, "--length", 4096),
        cli("parity", shallow, shallow_export, "--length", 4096),
        rounds=1,
    )
    ratio = long.seconds / short.seconds
    print_row(
        "`parity`, 1.36B, 4,096 tokens",
        long,
        f"1,024 tokens {short}: {ratio:.1f}x",
        verdict("about 4x", ratio <= 4.6),
    )
    print_row(
        "the same with 4 layers of 16",
        fewer_layers,
        "",
        verdict("same memory for more layers", long.peak_mb <= 1.15 * fewer_layers.peak_mb),
    )
