"""Every command, through the CLI and the Python API, on a tiny model and on an awkward shape."""

import os
import sys
import uuid
from pathlib import Path

from benchmarks.bench import Bench, row
from benchmarks.measuring import CLI, measure
from tests.servers.hub import HubServer, client_environment

# The second call is timed: a program that imports the libraries pays for that only once.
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


def every_command(bench: Bench) -> None:
    store = bench.folder / "hub"
    for shape in ("tiny", "odd"):
        step, out = bench.checkpoint(shape, ranks=3), bench.out
        export, trace = bench.export(step), step.parent / "trace.safetensors"
        faulty = _with_wrong_beta(export)
        measure(*CLI, "record", step, trace)
        work = {
            "inspect": (("inspect", step), "convert.inspect(step)"),
            "convert": (("convert", step, out), "convert.convert(step, out)"),
            "convert --parity": (
                ("convert", step, out, "--parity"),
                "convert.convert(step, out, parity=True)",
            ),
            "diff": (("diff", step, export), "convert.diff(step, export)"),
            "average": (("average", step, step, out), "convert.average([step, step], out)"),
            "import": (("import", export, out), "convert.import_model(export, out)"),
            "parity --generation": (
                ("parity", step, export, "--generation"),
                "parity.parity(step, export, generation=True)",
            ),
            "parity": (("parity", step, export), "parity.parity(step, export)"),
            "parity, diagnosing": (("parity", step, faulty), "parity.parity(step, faulty)"),
            "record": (("record", step, out), "parity.record(step, out)"),
            "parity --trace": (
                ("parity", "--trace", trace, export),
                "parity.parity(None, export, trace=trace)",
            ),
            "verify": (("verify", export), "hub.verify(export)"),
            "push": (("push", export, _new_repo()), "hub.push(export, repo)"),
            "series --push": (
                ("series", step.parent, out, "--push", _new_repo()),
                "hub.series(step.parent, out, push=repo)",
            ),
        }
        if shape == "tiny":
            work["demo"] = (("demo",), "parity.demo()")
        with HubServer(store) as server:
            env = client_environment(server.url, bench.folder / "home")
            for name, (words, call) in work.items():
                bench.clear(store), bench.clear(out), store.mkdir()
                cli = measure(*CLI, *words, status=int(faulty in words or name == "diff"), env=env)
                places = (step, export, faulty, trace, out, _new_repo(), _new_repo())
                api = measure(sys.executable, "-c", _TIMED_CALL.format(call), *places, env=env)
                row(
                    f"`{name}`, {shape}",
                    cli,
                    f"Python API {float(api.output.split()[-1]):.2f} s",
                    "",
                )
        bench.clear(step.parent)


def _with_wrong_beta(export: Path) -> Path:
    """A fault in three layers of every four."""
    faulty = export.with_name("faulty")
    faulty.mkdir()
    for path in export.iterdir():
        if path.name != "config.json":
            os.mapping(path, faulty / path.name)
    config = (export / "config.json").read_text()
    (faulty / "config.json").write_text(config.replace('eigval": true', 'eigval": false'))
    return faulty


def _new_repo() -> str:
    return f"bench/{uuid.uuid4().hex}"
