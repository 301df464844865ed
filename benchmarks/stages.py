"""Run the three stages of a series one after another, and print the seconds that each takes.

python -m benchmarks.stages RUN OUT REPO_ID
"""

import sys
import time
from pathlib import Path

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity


def time_stages(run: Path, out: Path, repo_id: str) -> list[float]:
    """Return the seconds to convert, to check and to push all the steps of a run."""

    def push_step(step: Path, export: Path) -> None:
        push(export, repo_id, revision=step.name)

    seconds = []
    for stage in (convert, parity, push_step):
        start = time.perf_counter()
        for step in sorted(run.glob("step*")):
            stage(step, out / step.name)
        seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    print(*time_stages(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
