"""An export has the right tokenizer, chat template and stop tokens."""

import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.support import TOKENIZER, cli, contents, editing, raises_refusal, read_json, refused

TEXT = "It's 1234567 (so).\n\n  def the_end():\r\n\treturn<|im_end|>"


def stops(export):
    return read_json(export / "generation_config.json")["eos_token_id"]


@pytest.mark.parametrize("name", ["olmo_hybrid", "llama", "qwen3"])
def test_auto_tokenizer_gives_the_ids_of_the_file(name, tmp_path, out):
    convert(a.save(a.PLAIN[name], tmp_path), out)
    assert (out / "tokenizer.json").read_bytes() == (TOKENIZER / "tokenizer.json").read_bytes()
    loaded = AutoTokenizer.from_pretrained(out)
    assert (
        loaded(TEXT).input_ids
        == Tokenizer.from_file(str(TOKENIZER / "tokenizer.json")).encode(TEXT).ids
    )
    assert loaded.chat_template == read_json(TOKENIZER / "tokenizer_config.json")["chat_template"]


def test_parity_catches_a_class_that_rebuilds_the_pipeline(tmp_path, out):
    step = a.save(a.PLAIN["llama"], tmp_path)
    convert(step, out)
    with editing(out / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "GPT2Tokenizer"
    report = parity(step, out)
    assert [check for check, outcome in report.checks.items() if outcome == "failed"] == [
        "tokenizer"
    ]
    assert "PreTrainedTokenizerFast" in report.diagnoses[0].fix

    (out / "olmo_hybrid_manifest.json").unlink()
    cli("import", out, tmp_path / "imported")
    assert "GPT2Tokenizer rebuilds" in cli("parity", tmp_path / "imported", out)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("tokenizer_config.json", lambda c: c.update(eos_token="<|pad|>"), "eos token's id is 499"),
        ("generation_config.json", lambda c: c.update(eos_token_id=3), "stops at [3]"),
        (
            "tokenizer.json",
            lambda t: t["model"]["vocab"].update({"!": 1, '"': 0}),
            "vocabulary differs",
        ),
        ("tokenizer.json", lambda t: t["model"]["merges"].pop(), "other ids"),
    ],
)
def test_parity_checks_ids_and_special_tokens(file, change, words, hybrid, export):
    with editing(export / file) as document:
        change(document)
    assert words in parity(hybrid, export).first_failure.message


def test_option_then_inside_then_beside_then_hub(step, hub, out, tmp_path):
    def chosen(**options):
        convert(step, out, overwrite=True, **options)
        return (out / "chat_template.jinja").read_text()

    beside = step.parent / "tokenizer"
    for name, folder in {
        "option": tmp_path / "mine",
        "inside": step / "tokenizer",
        "beside": beside,
    }.items():
        shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(name)
    assert (chosen(tokenizer=tmp_path / "mine"), chosen()) == ("option", "inside")
    shutil.rmtree(step / "tokenizer")
    assert chosen() == "beside"
    assert not hub.requests
    shutil.rmtree(beside)
    with raises_refusal("tokenizer_not_found") as raised:
        chosen()
    assert "example/tiny-tokenizer" in raised.value.cause
    assert "--no-tokenizer" in raised.value.next_step
    hub.put("example/tiny-tokenizer", contents(TOKENIZER) | {"chat_template.jinja": b"hub"})
    assert chosen() == "hub"


def test_no_tokenizer_keeps_the_configs_ids(step, out):
    (step.parent / "tokenizer" / "tokenizer.json").unlink()
    with editing(step / "config.json") as config:
        config["data_loader"]["tokenizer"] = config["dataset"]["tokenizer"]
        config["dataset"] = [{"paths": []}]
    cli("convert", step, out, "--no-tokenizer", "--parity")
    assert not list(out.glob("tokenizer*"))
    assert stops(out) == 496


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", [496, 498]),
        (
            "<|im_start|>{{ m.content + (eos_token if loop.last else '<|im_' ~ 'end|>') }}",
            [496, 498],
        ),
        ("{{ m.role }}: {% generation %}{{ m.content }} <|pad|>{% endgeneration %}", [496, 499]),
        (
            "<|im_start|>{{ m.content }}{{ eos_token if m.role == 'assistant' else '<|im_end|>' }}",
            496,
        ),
        ("<|im_start|>{{ m.role }}\n{{ m.content }}\n", 496),
    ],
)
def test_generation_stops_where_the_template_ends_an_answer(turn, expected, hybrid, out, tmp_path):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    (tmp_path / "chat.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    cli("convert", hybrid, out, "--chat-template", tmp_path / "chat.jinja")
    assert stops(out) == expected
    assert AutoTokenizer.from_pretrained(out).chat_template == template


@pytest.mark.parametrize(
    "body", ["{% if", "{{ messages.__class__.__mro__[1] }}", "{{ 'a' * 10**10 }}"]
)
def test_template_that_cannot_render_is_refused(body, hybrid, out, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}" + body)
    error = refused("convert", hybrid, out, "--chat-template", tmp_path / "chat.jinja")
    assert error["code"] == "invalid_chat_template" and "--eos-token" in error["next_step"]


def test_eos_tokens_add_to_the_stops(hybrid, out):
    error = refused("convert", hybrid, out, "--eos-token", "<|nope|>")
    assert error["code"] == "invalid_option" and "<|nope|>" in error["cause"]
    cli("convert", hybrid, out, "--eos-token", "<|pad|>", "--eos-token", "7")
    assert stops(out) == [496, 498, 499, 7]


@pytest.mark.parametrize(
    ("file", "change", "code", "named"),
    [
        (
            "tokenizer.json",
            lambda t: t["model"]["vocab"].update(big=600),
            "tokenizer_mismatch",
            "512",
        ),
        ("tokenizer.json", lambda t: t.pop("model"), "invalid_tokenizer", "tokenizer.json"),
        (
            "tokenizer_config.json",
            lambda c: c.update(pad_token="[PAD]"),
            "invalid_tokenizer",
            "[PAD]",
        ),
        (
            "../step300/config.json",
            lambda c: c["dataset"]["tokenizer"].update(eos_token_id=5, vocab_size=510),
            "tokenizer_mismatch",
            "id 5",
        ),
    ],
)
def test_tokenizer_that_does_not_fit_is_refused(file, change, code, named, step, out):
    with editing(step.parent / "tokenizer" / file) as document:
        change(document)
    with raises_refusal(code) as raised:
        convert(step, out)
    assert named in raised.value.cause
