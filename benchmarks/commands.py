"""Time every command, through the CLI and the Python API, on a tiny model and on an odd shape."""

import os
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Command, Workspace, cli, delete, measure, print_row
from tests.servers.hub import HubServer, client_environment

# The call is made twice and the second is timed, because a program imports its libraries only once.
_TIMED_CALL = """
import shutil, sys, time
from pathlib import Path
from olmo_hybrid import convert, hub, parity
step, export, faulty, trace, out = map(Path, sys.argv[1:6])
for repo in sys.argv[6:]:
    shutil.rmtree(out, ignore_errors=True)
    out.unlink(missing_ok=True)
    for stored in out.with_name("hub").iterdir():
        stored.unlink()
    start = time.perf_counter()
    {}
print(time.perf_counter() - start)
"""


class Case(NamedTuple):
    """The same work as a command and as a Python call."""

    name: str
    command: Command
    python_call: str
    status: int = 0


def every_command(workspace: Workspace) -> None:
    """Print a row for each command and each of the two models."""
    hub_storage = workspace.folder / "hub"
    out = workspace.out
    for shape in ("tiny", "odd"):
        step = workspace.checkpoint(shape, ranks=3)
        export = workspace.export(step)
        faulty = _copy_with_wrong_beta(export)
        trace = step.parent / "trace.safetensors"
        measure(cli("record", step, trace))
        paths = (step, export, faulty, trace, out)
        cases = _cases(*paths)
        if shape == "tiny":
            cases.append(Case("demo", cli("demo"), "parity.demo()"))

        with HubServer(hub_storage) as server:
            env = client_environment(server.url, workspace.folder / "home")
            for case in cases:
                delete(out)
                delete(hub_storage)
                hub_storage.mkdir()
                from_cli = measure(case.command, case.status, env)
                program = _TIMED_CALL.format(case.python_call)
                command = (sys.executable, "-c", program, *paths, _new_repo_id(), _new_repo_id())
                api_seconds = measure(command, env=env).last_numbers(1)[0]
                name = f"`{case.name}`, {shape}"
                print_row(name, from_cli, f"Python API {api_seconds:.2f} s", "")
        delete(step.parent)


def _cases(step: Path, export: Path, faulty: Path, trace: Path, out: Path) -> list[Case]:
    return [
        Case("inspect", cli("inspect", step), "convert.inspect(step)"),
        Case("convert", cli("convert", step, out), "convert.convert(step, out)"),
        Case(
            "convert --parity",
            cli("convert", step, out, "--parity"),
            "convert.convert(step, out, parity=True)",
        ),
        Case("diff", cli("diff", step, export), "convert.diff(step, export)", status=1),
        Case("average", cli("average", step, step, out), "convert.average([step, step], out)"),
        Case("import", cli("import", export, out), "convert.import_model(export, out)"),
        Case(
            "parity --generation",
            cli("parity", step, export, "--generation"),
            "parity.parity(step, export, generation=True)",
        ),
        Case("parity", cli("parity", step, export), "parity.parity(step, export)"),
        Case(
            "parity, diagnosing",
            cli("parity", step, faulty),
            "parity.parity(step, faulty)",
            status=1,
        ),
        Case("record", cli("record", step, out), "parity.record(step, out)"),
        Case(
            "parity --trace",
            cli("parity", "--trace", trace, export),
            "parity.parity(None, export, trace=trace)",
        ),
        Case("verify", cli("verify", export), "hub.verify(export)"),
        Case("push", cli("push", export, _new_repo_id()), "hub.push(export, repo)"),
        Case(
            "series --push",
            cli("series", step.parent, out, "--push", _new_repo_id()),
            "hub.series(step.parent, out, push=repo)",
        ),
    ]


def _copy_with_wrong_beta(export: Path) -> Path:
    """Return a copy of the export in which every GatedDeltaNet layer has a wrong setting."""
    faulty = export.with_name("faulty")
    faulty.mkdir()
    for path in export.iterdir():
        if path.name != "config.json":
            os.link(path, faulty / path.name)
    config = (export / "config.json").read_text()
    (faulty / "config.json").write_text(config.replace('eigval": true', 'eigval": false'))
    return faulty


def _new_repo_id() -> str:
    return f"bench/{uuid.uuid4().hex}"
