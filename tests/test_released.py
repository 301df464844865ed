"""What users stored with an earlier release still opens, passes and pushes."""

import shutil

import pytest

from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.hub import push, series
from olmo_hybrid.parity import parity
from tests.support import FIXTURES, ROOT, cli, editing, fixture, read_json

RELEASED = ROOT / "tests" / "released" / "0.1.0"
SOURCES = {
    "custom-code": "hybrid-postnorm",
    "options": "hybrid-grouped",
    "series/step300": "moe-dropless",
}


def without_loss_weights(config):
    """Drop the MoE loss coefficients, which release 0.1.0 did not export."""
    return {key: value for key, value in config.items() if not key.endswith("_loss_coef")}


def restored(name, tmp_path):
    """Return a copy of a stored export, with the large files that git does not keep."""
    shutil.copytree(RELEASED, tmp_path / "stored")
    convert(fixture(SOURCES[name]), tmp_path / "fresh", custom_code=True)
    for file in ("model.safetensors", "tokenizer.json"):
        shutil.copy(tmp_path / "fresh" / file, tmp_path / "stored" / name)
    return tmp_path / "stored" / name


@pytest.mark.parametrize("name", SOURCES)
def test_export_pushes_by_its_receipt_passes_and_can_be_replaced(name, tmp_path, hub):
    export = restored(name, tmp_path)
    assert push(export, "lab/model").verified
    report = parity(fixture(SOURCES[name]), export)
    assert report.passed and bool(report.unchecked) == (name == "options")
    options = {}
    if name == "options":
        options = {"chat_template": export / "chat_template.jinja", "eos_tokens": [7]}
    assert parity(fixture(SOURCES[name]), export, **options).passed
    assert push(export, "lab/model").verified
    assert "superseded" not in str(convert(fixture("hybrid-fla"), export, overwrite=True).notes)


@pytest.mark.parametrize("name", ["custom-code", "series/step300"])
def test_exports_are_still_the_same_but_for_the_loss_weights(name, tmp_path):
    for path in restored(name, tmp_path).iterdir():
        fresh = tmp_path / "fresh" / path.name
        if path.name == "config.json":
            assert read_json(path) == without_loss_weights(read_json(fresh))
        elif path.name not in ("olmo_hybrid_manifest.json", "parity_receipt.json"):
            assert path.read_bytes() == fresh.read_bytes()


def test_old_receipt_does_not_cover_checks_that_its_release_lacked(tmp_path):
    from olmo_hybrid.parity.hashing import sha256

    export = restored("series/step300", tmp_path)
    with editing(export / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "other/repo--modeling_x.X"}
    with editing(export / "parity_receipt.json") as receipt:
        receipt["files"]["config.json"] = sha256(export / "config.json")
    assert "auto_map" in cli("push", export, "lab/model", "--dry-run", status=2)


def test_trace(tmp_path):
    export = restored("series/step300", tmp_path)
    assert parity(None, export, trace=RELEASED / "trace.safetensors").passed


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}])
def test_series_resumes_from_its_records(options, tmp_path):
    export = restored("series/step300", tmp_path)
    with editing(export.parent / ".series" / "step300.json") as record:
        # Git does not keep modification times.
        for file, state in record["files"].items():
            state[1] = (export / file).stat().st_mtime_ns
    (step,) = series(FIXTURES / "moe-dropless", export.parent, **options).steps
    # The export is replaced, because its config lacks the experts' loss weights.
    assert step.status == "done" and "router_aux_loss_coef" in read_json(export / "config.json")
    (step,) = series(FIXTURES / "moe-dropless", export.parent, **options).steps
    assert step.status == "skipped"


def test_import_restores_its_length_and_vocabulary(tmp_path, out):
    native = tmp_path / "native"
    import_model(restored("series/step300", tmp_path), native, pad_vocab=384)
    shutil.copytree(RELEASED / "import", native, dirs_exist_ok=True)
    step = tmp_path / "runs" / "step1"
    shutil.copytree(native / "model_and_optim", step / "model_and_optim")
    shutil.copy(native / "config.json", step)
    with editing(step / "config.json") as config:
        config.update(train_module={"max_sequence_length": 16}, trainer={"load_path": "native"})
    cli("convert", step, out, "--parity")
    assert without_loss_weights(read_json(out / "config.json")) == read_json(
        RELEASED / "series/step300/config.json"
    )
