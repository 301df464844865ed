"""What users stored with an earlier release still opens, passes and pushes."""

import shutil

import pytest

from olmo_hybrid.convert import convert, diff, import_model
from olmo_hybrid.hub import push, series
from olmo_hybrid.parity import parity
from tests.support import (
    FIXTURES,
    ROOT,
    assert_same_tensors,
    cli,
    editing,
    fixture,
    read_json,
    weights,
)

RELEASED = ROOT / "tests" / "released"
BUNDLED = {
    "0.2.0/custom-code/step300": "hybrid-postnorm",
    "0.2.0/olmo3moe/step300": "kda-moe",
}
SOURCES = {
    "0.1.0/custom-code": "hybrid-postnorm",
    "0.1.0/options": "hybrid-grouped",
    "0.1.0/series/step300": "moe-dropless",
    **BUNDLED,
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


def restore_times(export):
    """Put the files' modification times, which git does not keep, into the series' record."""
    with editing(export.parent / ".series" / "step300.json") as record:
        for file, state in record["files"].items():
            state[1] = (export / file).stat().st_mtime_ns


@pytest.mark.parametrize("name", SOURCES)
def test_export_pushes_by_its_receipt_passes_and_can_be_replaced(name, tmp_path, hub):
    export = restored(name, tmp_path)
    assert push(export, "lab/model").verified
    report = parity(fixture(SOURCES[name]), export)
    assert report.passed and bool(report.unchecked) == (name == "0.1.0/options")
    options = {}
    if name == "0.1.0/options":
        options = {"chat_template": export / "chat_template.jinja", "eos_tokens": [7]}
    assert parity(fixture(SOURCES[name]), export, **options).passed
    assert push(export, "lab/model").verified
    assert "superseded" not in str(convert(fixture("hybrid-fla"), export, overwrite=True).notes)


def test_exports_are_still_the_same_but_for_the_loss_weights(tmp_path):
    for path in restored("0.1.0/series/step300", tmp_path).iterdir():
        fresh = tmp_path / "fresh" / path.name
        if path.name == "config.json":
            assert read_json(path) == without_loss_weights(read_json(fresh))
        elif path.name not in ("olmo_hybrid_manifest.json", "parity_receipt.json"):
            assert path.read_bytes() == fresh.read_bytes()


def test_old_receipt_does_not_cover_checks_that_its_release_lacked(tmp_path):
    from olmo_hybrid.parity.hashing import sha256

    export = restored("0.1.0/series/step300", tmp_path)
    with editing(export / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "other/repo--modeling_x.X"}
    with editing(export / "parity_receipt.json") as receipt:
        receipt["files"]["config.json"] = sha256(export / "config.json")
    assert "auto_map" in cli("push", export, "lab/model", "--dry-run", status=2)


def test_trace(tmp_path):
    export = restored("0.1.0/series/step300", tmp_path)
    assert parity(None, export, trace=RELEASED / "0.1.0/trace.safetensors").passed


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}])
def test_series_resumes_from_its_records(options, tmp_path):
    export = restored("0.1.0/series/step300", tmp_path)
    restore_times(export)
    (step,) = series(FIXTURES / "moe-dropless", export.parent, **options).steps
    # The export is replaced, because its config lacks the experts' loss weights.
    assert step.status == "done" and "router_aux_loss_coef" in read_json(export / "config.json")
    (step,) = series(FIXTURES / "moe-dropless", export.parent, **options).steps
    assert step.status == "skipped"


def test_import_restores_its_length_and_vocabulary(tmp_path, out):
    native = tmp_path / "native"
    import_model(restored("0.1.0/series/step300", tmp_path), native, pad_vocab=384)
    shutil.copytree(RELEASED / "0.1.0/import", native, dirs_exist_ok=True)
    step = tmp_path / "runs" / "step1"
    shutil.copytree(native / "model_and_optim", step / "model_and_optim")
    shutil.copy(native / "config.json", step)
    with editing(step / "config.json") as config:
        config.update(train_module={"max_sequence_length": 16}, trainer={"load_path": "native"})
    cli("convert", step, out, "--parity")
    assert without_loss_weights(read_json(out / "config.json")) == read_json(
        RELEASED / "0.1.0/series/step300/config.json"
    )


@pytest.mark.parametrize("name", BUNDLED)
def test_export_with_earlier_code_is_the_same_model_as_todays(name, tmp_path):
    old, new = restored(name, tmp_path), tmp_path / "fresh"
    for file in ("tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (old / file).read_bytes() == (new / file).read_bytes()
    assert parity(old, new).passed and parity(new, old).passed
    differences = diff(old, new)
    assert differences.files and not differences.unpaired
    assert {tensor.max_abs for tensor in differences.tensors} == {0}
    assert diff(fixture(SOURCES[name]), old).files == []

    import_model(old, tmp_path / "native")
    convert(tmp_path / "native", tmp_path / "again", custom_code=True)
    assert_same_tensors(weights(tmp_path / "again"), weights(old))


def test_olmo3moe_keeps_its_config_keys(tmp_path):
    old = read_json(restored("0.2.0/olmo3moe/step300", tmp_path) / "config.json")
    new = read_json(tmp_path / "fresh" / "config.json")
    assert without_loss_weights(new) | {"auto_map": old["auto_map"]} == old


@pytest.mark.parametrize("name", BUNDLED)
def test_earlier_code_that_was_edited_is_never_run(name, tmp_path):
    export = restored(name, tmp_path)
    (file,) = export.glob("*.py")
    with open(file, "a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    report = parity(fixture(SOURCES[name]), export)
    assert report.checks["files"] == "failed" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", BUNDLED)
def test_series_replaces_an_export_with_earlier_code(name, tmp_path, hub):
    export = restored(name, tmp_path)
    restore_times(export)
    with editing(export.parent / ".series" / "step300.json") as record:
        record["source"] = str(fixture(SOURCES[name]))
    push(export, "lab/run", revision="step300")
    for status in ("done", "skipped"):
        run = FIXTURES / SOURCES[name]
        (step,) = series(run, export.parent, custom_code=True, push="lab/run").steps
        assert step.status == status
    todays = {file.name for file in (tmp_path / "fresh").glob("*.py")}
    assert {file.name for file in export.glob("*.py")} == todays
    assert {file for file in hub.files("lab/run", "step300") if file.endswith(".py")} == todays


@pytest.mark.parametrize("name", ["import", "average"])
def test_native_output_of_a_custom_hybrid_converts(name, tmp_path, out):
    export = restored("0.2.0/custom-code/step300", tmp_path)
    native = tmp_path / "stored" / "0.2.0" / name
    import_model(export, tmp_path / "weights")
    shutil.copytree(tmp_path / "weights" / "model_and_optim", native / "model_and_optim")
    shutil.copy(export / "tokenizer.json", native / "tokenizer")
    cli("convert", native, out, "--custom-code", "--parity")
    assert_same_tensors(weights(out), weights(export))
    ingredients = read_json(out / "parity_receipt.json")["source"].get("ingredients", [])
    assert [one["weight"] for one in ingredients] == ([0.25, 0.75] if name == "average" else [])
