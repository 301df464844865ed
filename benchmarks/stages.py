"""Print the seconds that each stage of a series takes alone, for all the steps of a run.

python -m benchmarks.stages RUN OUT REPO_ID
"""

import sys
import time
from pathlib import Path

from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity

run, out, repo = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
stages = (convert, parity, lambda step, export: push(export, repo, revision=step.name))
times = []
for stage in stages:
    start = time.perf_counter()
    for step in sorted(run.glob("step*")):
        stage(step, out / step.name)
    times.append(time.perf_counter() - start)
print(*times)
