"""Generate inputs, measure whole processes side by side, and print a Markdown table."""

import argparse
import platform
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.bench import Bench, row
from benchmarks.commands import every_command
from olmo_hybrid.checkpoint.storage.folders import cores

SCENARIOS = {
    "peer": targets.peer,
    "7b": targets.full_size,
    "experts": targets.experts,
    "ranks": targets.many_ranks,
    "remote": targets.remote,
    "series": targets.whole_run,
    "two": targets.two_models,
    "windows": targets.windows,
    "generation": targets.generation,
    "rearranged": targets.rearranged,
    "long": targets.long_input,
    "commands": every_command,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)} (default: all)")
parser.add_argument("--scratch", help="where inputs go, and are deleted from; 7b needs 50 GB")
arguments = parser.parse_args()
if unknown := set(arguments.scenarios) - SCENARIOS.keys():
    parser.error(f"unknown scenario {min(unknown)}")

print(f"{cores()} cores, {platform.machine()}, Python {platform.python_version()}\n")
row("Work", "Time, peak memory", "Beside it", "Target")
row(*["---"] * 4)
for name in arguments.scenarios or SCENARIOS:
    with tempfile.TemporaryDirectory(prefix="olmo-hybrid-bench-", dir=arguments.scratch) as scratch:
        SCENARIOS[name](Bench(Path(scratch)))
