"""Run a whole process and take its time and memory. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CLI = (sys.executable, "-m", "olmo_hybrid.cli")


class Usage(NamedTuple):
    seconds: float
    peak_mb: float
    """Resident memory, mapped files included."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.{2 if self.seconds < 10 else 1}f} s, {self.peak_mb:,.0f} MB"


def module(name: str, *arguments: object) -> tuple[object, ...]:
    return (sys.executable, "-m", f"benchmarks.{name}", *arguments)


def measure(*command: object, status: int = 0, env: dict[str, str] | None = None) -> Usage:
    peak_kb, finished = 0, threading.Event()

    def watch() -> None:
        nonlocal peak_kb
        # getrusage would count this process's own memory, which the child starts out with.
        while not finished.wait(0.02):
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/status").read_text()
                if found := re.search(r"VmHWM:\s+(\d+)", text):
                    peak_kb = max(peak_kb, int(found[1]))

    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        threading.Thread(target=watch, daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - start
        finished.set()
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{output[-3000:]}")
    return Usage(seconds, peak_kb * 1024 / 1e6, output)


def median(usages: list[Usage]) -> Usage:
    """The middle time, with the highest memory of any run."""
    middle = sorted(usages)[len(usages) // 2]
    return middle._replace(peak_mb=max(u.peak_mb for u in usages))


def files_under(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def size_of(*folders: Path) -> int:
    return sum(path.stat().st_size for path in files_under(*folders))


def evict(*folders: Path) -> None:
    """Drop files from the page cache."""
    os.sync()
    for path in files_under(*folders):
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
