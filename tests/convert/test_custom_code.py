"""Exports that carry their own modeling file."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.convert.custom_code import digest
from olmo_hybrid.convert.families import FAMILIES, family_named
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.support import ROOT, fixture, read_json, token_ids

CUSTOM = family_named("olmo_hybrid_custom")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generates_with_a_cache_what_the_original_does(attention, tmp_path, out):
    step = a.save(a.PLAIN["olmo_hybrid_custom"], tmp_path)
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
    assert read_json(out / "config.json")["model_type"] == "olmo_hybrid_custom"
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(out, trust_remote_code=False)
    assert convert(hybrid, out, custom_code=True, overwrite=True).model_type == "olmo_hybrid"
    assert not list(out.glob("*.py"))


def test_parity_never_runs_the_folders_code_and_fails_if_it_differs(out, tmp_path):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    with open(next(out.glob("*.py")), "a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    report = parity(step, out)
    assert not (tmp_path / "ran").exists()
    assert (report.checks["files"], report.checks["function"]) == ("failed", "passed")


def test_the_file_of_an_earlier_release_is_what_runs(out, monkeypatch):
    convert(step := fixture("hybrid-postnorm"), out, custom_code=True)
    shutil.copy(ROOT / "tests/released/0.1.0/custom-code" / CUSTOM.bundle.file, out)
    monkeypatch.setattr(type(CUSTOM.bundle), "code", b"raise ImportError")
    assert parity(step, out).passed
    assert push(out, "lab/model", dry_run=True).verified


@pytest.mark.parametrize("bundle", [f.bundle for f in FAMILIES if f.bundle], ids=lambda b: b.module)
def test_todays_file_is_listed_for_later_releases(bundle):
    assert digest(bundle.code) in bundle.released
