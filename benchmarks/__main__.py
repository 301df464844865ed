"""Generate inputs, time each command next to its baseline, and print a Markdown table."""

import argparse
import platform
import tempfile
from pathlib import Path

from benchmarks import commands, scenarios
from benchmarks.harness import Workspace, print_row
from olmo_hybrid.checkpoint.storage.folders import cores

SCENARIOS = {
    "peer": scenarios.against_olmo_core,
    "7b": scenarios.full_size,
    "experts": scenarios.experts,
    "ranks": scenarios.many_ranks,
    "remote": scenarios.remote,
    "series": scenarios.whole_run,
    "two": scenarios.two_models,
    "windows": scenarios.sliding_windows,
    "generation": scenarios.generation,
    "rearranged": scenarios.rearranged_weights,
    "long": scenarios.long_input,
    "commands": commands.every_command,
}


def main() -> None:
    """Run the scenarios that the command line names, each in a temporary folder of its own."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)} (default: all)"
    )
    parser.add_argument("--scratch", help="the folder for temporary inputs; 7b needs 50 GB")
    arguments = parser.parse_args()
    for name in arguments.scenarios:
        if name not in SCENARIOS:
            parser.error(f"unknown scenario {name}")

    print(f"{cores()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print_row("Work", "Time, peak memory", "Compared with", "Target")
    print_row("---", "---", "---", "---")
    for name in arguments.scenarios or SCENARIOS:
        scratch = tempfile.TemporaryDirectory(prefix="olmo-hybrid-bench-", dir=arguments.scratch)
        with scratch as folder:
            SCENARIOS[name](Workspace(Path(folder)))


if __name__ == "__main__":
    main()
