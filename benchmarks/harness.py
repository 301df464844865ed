"""Run commands as whole processes, and measure their time and memory. This needs Linux."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

Command = Sequence[object]


@dataclass(frozen=True)
class Measurement:
    """What one process used and printed."""

    seconds: float
    peak_mb: float
    """Resident memory, including memory-mapped files."""
    output: str

    def __str__(self) -> str:
        decimals = 2 if self.seconds < 10 else 1
        return f"{self.seconds:.{decimals}f} s, {self.peak_mb:,.0f} MB"

    def last_numbers(self, count: int) -> list[float]:
        """Return the numbers that the process printed last."""
        return [float(word) for word in self.output.split()[-count:]]


def cli(*arguments: object) -> Command:
    """Return the command that runs `olmo-hybrid` with these arguments."""
    return (sys.executable, "-m", "olmo_hybrid.cli", *arguments)


def script(name: str, *arguments: object) -> Command:
    """Return the command that runs the module `benchmarks.<name>` with these arguments."""
    return (sys.executable, "-m", f"benchmarks.{name}", *arguments)


def measure(command: Command, status: int = 0, env: dict[str, str] | None = None) -> Measurement:
    """Run a command once.

    Args:
        command: The program and its arguments.
        status: The exit status that it must end with.
        env: Variables to add to its environment.
    """
    peak_kb = 0
    finished = threading.Event()

    def poll_memory() -> None:
        nonlocal peak_kb
        # getrusage would count this process's own memory, which the child starts out with.
        while not finished.wait(0.02):
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/status").read_text()
                if match := re.search(r"VmHWM:\s+(\d+)", text):
                    peak_kb = max(peak_kb, int(match[1]))

    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | (env or {}))
        threading.Thread(target=poll_memory, daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - start
        finished.set()
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise RuntimeError(f"{words} exited with {process.returncode}:\n{output[-3000:]}")
    return Measurement(seconds, peak_kb * 1024 / 1e6, output)


class Workspace:
    """A temporary folder in which a scenario generates its inputs and runs its commands."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        """Where a measured command writes. It is deleted before each run."""

    def checkpoint(
        self, shape: str, ranks: int = 8, *, optimizer: bool = False, step_number: int = 0
    ) -> Path:
        """Generate a checkpoint with random weights, and return its step folder.

        Args:
            shape: A key of `benchmarks.shapes.SHAPES`.
            ranks: The number of ranks that it is sharded over.
            optimizer: Whether it also holds Adam's moments.
            step_number: Names the step folder, and seeds the weights.
        """
        step = self.folder / f"{shape}-{ranks}" / f"step{step_number}"
        flags = ["optimizer"] if optimizer else []
        measure(script("generate", shape, ranks, step, *flags))
        return step

    def export(self, step: Path) -> Path:
        """Convert a step into a folder next to it, and return that folder."""
        export = step.with_name(f"{step.name}-hf")
        measure(cli("convert", step, export))
        return export

    def compare(
        self, *commands: Command, rounds: int = 3, cold: Sequence[Path] = ()
    ) -> list[Measurement]:
        """Return each command's median time, with the highest memory of any of its runs.

        The commands take turns, so that a change in the machine's speed affects them all.

        Args:
            commands: What to run.
            rounds: How often to run each command.
            cold: Folders to drop from the page cache before each run.
        """
        runs: list[list[Measurement]] = [[] for _ in commands]
        for _ in range(rounds):
            for command, measurements in zip(commands, runs, strict=True):
                delete(self.out)
                _drop_from_page_cache(cold)
                # `diff` exits with 1 when the models differ, as they do in every scenario.
                status = 1 if "diff" in command else 0
                measurements.append(measure(command, status))
        delete(self.out)
        return [_median(measurements) for measurements in runs]


def delete(path: Path) -> None:
    """Delete a file or folder, and wait for the disk, so that the next run does not pay for it."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def size_of(*folders: Path) -> int:
    """Return the number of bytes in all the files under these folders."""
    return sum(path.stat().st_size for path in _files_under(folders))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(target: str, met: bool) -> str:
    """Return the table cell that says whether a target was met."""
    return f"{target}: met" if met else f"{target}: **missed**"


def _median(measurements: list[Measurement]) -> Measurement:
    by_time = sorted(measurements, key=lambda measurement: measurement.seconds)
    peak_mb = max(measurement.peak_mb for measurement in measurements)
    return replace(by_time[len(by_time) // 2], peak_mb=peak_mb)


def _files_under(folders: Sequence[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def _drop_from_page_cache(folders: Sequence[Path]) -> None:
    os.sync()
    for path in _files_under(folders):
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
