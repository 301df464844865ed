"""2.0 and 2 are one number in JSON, but not to transformers."""

import codecs
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.checkpoint.native.step import open_checkpoint
from olmo_hybrid.convert import convert, import_model
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.checks.usage import generation_error
from tests.support import contents, editing, read_json

GENERATION = "generation_config.json"
SETTINGS = {
    "do_sample": True,
    "temperature": 2.0,
    "repetition_penalty": 2.0,
    "sequence_bias": [[[5], -3.0]],
    "top_k": 20,
    "top_p": 1.0,
}


def write_every_number_with_a_point(path):
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))


def generate(export):
    model = AutoModelForCausalLM.from_pretrained(export)
    return model.generate(torch.arange(9)[None], min_new_tokens=2, max_new_tokens=2)


def test_settings_come_back_as_written(export, out, tmp_path):
    with editing(export / GENERATION) as generation:
        generation |= SETTINGS
    import_model(export, tmp_path / "native")
    convert(tmp_path / "native", out)
    assert repr({key: read_json(out / GENERATION)[key] for key in SETTINGS}) == repr(SETTINGS)


def test_import_record_with_integers_gives_an_export_that_generates(export, out, tmp_path):
    import_model(export, native := tmp_path / "native")
    with editing(native / "config.json") as config:
        as_integers = json.loads(json.dumps(SETTINGS).replace(".0", ""))
        config["olmo_hybrid_import"]["generation"] |= as_integers
    assert convert(native, out, parity=True).report.passed
    assert generate(out).shape == (1, 11)

    # The source agrees with this export, so only transformers can tell that it is broken.
    with editing(out / GENERATION) as generation:
        generation["repetition_penalty"] = 2
    assert "cannot generate" in parity(native, out).first_failure.message


def test_native_sizes_with_a_point(hybrid, step, verified, out):
    write_every_number_with_a_point(step / "config.json")
    assert open_checkpoint(step).identity == open_checkpoint(hybrid).identity
    assert convert(step, out, parity=True).report.passed
    for file in ("config.json", GENERATION, "tokenizer_config.json"):
        assert (out / file).read_bytes() == (verified / file).read_bytes()


def test_hugging_face_sizes_with_a_point(export, tmp_path):
    with editing(export / GENERATION) as generation:
        generation |= SETTINGS
    import_model(export, tmp_path / "plain")
    for file in ("config.json", GENERATION):
        write_every_number_with_a_point(export / file)
    import_model(export, tmp_path / "pointed")
    for name in ("plain", "pointed"):
        convert(tmp_path / name, tmp_path / f"{name}-export")
        (tmp_path / f"{name}-export" / "olmo_hybrid_manifest.json").unlink()
    assert contents(tmp_path / "pointed-export") == contents(tmp_path / "plain-export")


def error_of(export, file=GENERATION):
    return generation_error(open_model(export, only="hf").model, file)


@pytest.mark.parametrize(
    ("settings", "works"),
    [
        ({"do_sample": True, "temperature": 2}, False),
        ({"do_sample": True, "top_k": 20.0}, False),
        ({"bad_words_ids": [[9999]]}, False),
        ({"max_new_tokens": -1}, False),
        ({"temperature": 0.0, "top_p": 0.9}, True),
        ({"stop_strings": ["END"], "cache_implementation": "offloaded", "max_length": 2}, True),
        ({"num_beams": 3, "num_return_sequences": 2, "min_new_tokens": 30}, True),
        ({"guidance_scale": 1.5, "repetition_penalty": 1.1, "max_new_tokens": 32768}, True),
    ],
)
def test_transformers_judges_the_generation_config(settings, works, export):
    with editing(export / GENERATION) as generation:
        generation |= settings
    assert (error_of(export) is None) == works, error_of(export)


def test_file_that_transformers_cannot_read(export):
    (export / GENERATION).write_bytes(codecs.BOM_UTF8 + (export / GENERATION).read_bytes())
    assert error_of(export) and not error_of(export, "config.json")
