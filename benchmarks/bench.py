"""A scratch folder in which scenarios generate inputs and run commands side by side."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import CLI, Usage, evict, measure, median, module

Command = Sequence[object]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        """What a measured command writes. It is removed before each run."""

    def checkpoint(
        self, shape: str, ranks: int = 8, *, optimizer: bool = False, number: int = 0
    ) -> Path:
        step = self.folder / f"{shape}-{ranks}" / f"step{number}"
        measure(*module("generate", shape, ranks, step, *["optimizer"] * optimizer))
        return step

    def export(self, step: Path) -> Path:
        measure(*CLI, "convert", step, export := step.with_name(f"{step.name}-hf"))
        return export

    def compare(
        self, *commands: Command, rounds: int = 3, cold: Sequence[Path] = ()
    ) -> list[Usage]:
        """Take turns, so that drift falls on all alike. `cold` is evicted before each run."""
        runs: list[list[Usage]] = [[] for _ in commands]
        for _ in range(rounds):
            for command, usages in zip(commands, runs, strict=True):
                self.clear(self.out)
                evict(*cold)
                usages.append(measure(*command, status=int("diff" in command)))
        self.clear(self.out)
        return [median(usages) for usages in runs]

    def clear(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        os.sync()


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"
