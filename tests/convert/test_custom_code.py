"""Exports that carry their own configuration and modeling files."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.checkpoint.storage.folders import LocalFolder
from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.convert.custom_code import Bundle, digests
from olmo_hybrid.convert.families import FAMILIES, family_named
from olmo_hybrid.convert.hf.model import read_any_model
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.float64 import Float64Recurrences
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.support import RECORDED, editing, fixture, raises_refusal, read_json, token_ids

BUNDLED_TYPES = ("olmo_core", "olmo3moe")
BUNDLES = [family.bundle for family in FAMILIES if family.bundle and family.bundle.files]
FILES = family_named("olmo_core").bundle.files


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generates_with_a_cache_what_the_original_does(attention, tmp_path, out):
    step = a.save(a.PLAIN["olmo_core"], tmp_path)
    convert(step, out, dtype="float32", custom_code=True)
    model = AutoModelForCausalLM.from_pretrained(
        out, trust_remote_code=True, attn_implementation=attention
    )
    ids = token_ids(66)
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=10,
        eos_token_id=511,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = load_model(step)(result.sequences)[0, 65:-1]
    assert len(expected) == 10 and (torch.cat(result.logits) - expected).abs().max() < 2e-4


def test_cannot_be_mistaken_for_the_stock_model(hybrid, out):
    convert(fixture("hybrid-postnorm"), out, custom_code=True)
    assert read_json(out / "config.json")["model_type"] == "olmo_core"
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(out, trust_remote_code=False)
    assert convert(hybrid, out, custom_code=True, overwrite=True).model_type == "olmo_hybrid"
    assert not list(out.glob("*.py"))


@pytest.mark.parametrize("name", [name for name in a.PLAIN if name.startswith(BUNDLED_TYPES)])
def test_passes_every_check_of_parity(name, tmp_path, out):
    convert(step := a.save(a.PLAIN[name], tmp_path), out, custom_code=True)
    assert_passes_every_check(step, out)


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: folder.name)
def test_trained_models_pass_every_check_of_parity(folder, out):
    if not family_named(convert(folder / "step300", out, custom_code=True).model_type).bundle:
        pytest.skip("It has a stock class.")
    assert_passes_every_check(folder / "step300", out)


def assert_passes_every_check(step, export):
    report = parity(step, export, generation=True, gradients=True, packed=True)
    not_passed = {check for check, state in report.checks.items() if state != "passed"}
    assert report.passed and not_passed == {"use"}, report.verdict  # That check is for ports.


def test_runs_in_float16_and_with_float64_recurrences(tmp_path, out):
    step = a.save(a.PLAIN["olmo_core/mixed"], tmp_path)
    convert(step, out, dtype="float16", custom_code=True)
    with Float64Recurrences() as mode:
        report = parity(step, out, length=40, generation=True)
    assert mode.was_used and report.passed, report.verdict


def test_the_wrong_convolution_is_named(out):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    with editing(out / "model.safetensors") as tensors:
        tensors["model.layers.0.linear_attn.k_conv1d.weight"] *= 2
    passed = {output.name: output.passed for output in parity(step, out, length=16).inside}
    assert passed["blocks.0.attention.q_conv1d"] and not passed["blocks.0.attention.k_conv1d"]


def test_parity_never_runs_the_folders_code_and_fails_if_it_differs(out, tmp_path):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    *edited, removed = FILES
    (out / removed).unlink()
    for file in edited:
        with open(out / file, "a") as code:
            code.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    report = parity(step, out)
    assert not (tmp_path / "ran").exists()
    assert (report.checks["files"], report.checks["function"]) == ("failed", "passed")
    assert {found.name for found in report.findings} == FILES.keys()


def test_the_files_of_an_earlier_release_are_what_runs(out, monkeypatch):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    later = dict.fromkeys(FILES, b"raise ImportError")
    monkeypatch.setattr(Bundle, "files", later)
    monkeypatch.setattr(Bundle, "known_versions", [digests(later), digests(FILES)])
    assert parity(step, out).passed
    assert push(out, "lab/model", dry_run=True).verified
    assert FILES.keys() <= read_json(out / "parity_receipt.json")["files"].keys()

    (out / "modeling_olmo_core.py").write_bytes(later["modeling_olmo_core.py"])
    assert read_any_model(LocalFolder(out)).has_foreign_code, "no release wrote this mixture"


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda bundle: bundle.name)
def test_todays_files_are_listed_for_later_releases(bundle):
    assert digests(bundle.files) in bundle.known_versions[1:], "Run .ci/record_bundled_code.py."


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda mixer: mixer["module"].update(conv_bias=True), "module.conv_bias"),
        (lambda mixer: mixer["module"].update(kind="mamba"), "module.kind"),
        (lambda mixer: mixer["module"].pop("key_head_dim"), "module.key_head_dim"),
        (lambda mixer: mixer["module"].update(allow_neg_eigval=None), "module.allow_neg_eigval"),
        (lambda mixer: mixer.update(name="mixer"), "blocks.gdn.0.name"),
        (lambda mixer: mixer.update(post_norm=None), "both null"),
        (lambda mixer: mixer["post_norm"].update(eps=0.5), "different epsilons"),
        (lambda mixer: mixer.update(parallel=True), "no supported OLMo-core block"),
    ],
)
def test_import_refuses_a_config_that_it_would_misread(change, named, out, tmp_path):
    convert(fixture("hybrid-postnorm"), out, custom_code=True)
    with editing(out / "config.json") as config:
        change(config["blocks"]["gdn"][0])
    with raises_refusal("unsupported_model") as raised:
        import_model(out, tmp_path / "native")
    assert named in str(raised.value)
