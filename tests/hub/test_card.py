"""Editing a model card's metadata, and what our section says about the model's source."""

import pytest
import yaml

from olmo_hybrid.hub import push
from olmo_hybrid.hub.card import BEGIN, END, Card
from olmo_hybrid.hub.card_settings import CardSettings
from olmo_hybrid.hub.card_usage import ModelUsage
from tests.support import cli, editing, raises_refusal

REPO = "lab/model"
OPTIONS = CardSettings(license="mit", tags=["new"])
ADDED = "license: mit\ntags:\n- new\n"
UNUSUAL = "# Ünï 🙂\nlanguage:\n- no  # Norwegian\n\nversion:   1.10\nrun: 0123\nday: 2026-13-45\n"

EDITS = {
    "empty": ("", ADDED),
    "only a comment": ("# later\n", "# later\n" + ADDED),
    "other keys": (UNUSUAL, UNUSUAL + ADDED),
    "nothing to do": ("tags: ['new']\nlicense: \"mit\"\n", "tags: ['new']\nlicense: \"mit\"\n"),
    "block list": (
        "tags:\n  - no # a\n  - '1.10' # b\n\n# c\nlicense:  gemma # d\nlicense_link: x\n",
        "tags:\n  - no # a\n  - '1.10' # b\n  - new\n\n# c\nlicense:  mit # d\nlicense_link: x\n",
    ),
    "block list at the end": ("tags:\n- a\n", "tags:\n- a\n- new\nlicense: mit\n"),
    "flow list": ("tags: [no, # a\n  b,]\n", "tags: [no, # a\n  b, new,]\nlicense: mit\n"),
    "empty values": ("tags: []\nlicense: # a\n", "tags: [new]\nlicense: mit # a\n"),
    "null": ("tags: null\n", "tags: [new]\nlicense: mit\n"),
    "scalar": ("tags: 1.10 # a\n", "tags: [1.10, new] # a\nlicense: mit\n"),
    "list to scalar": ("license:\n- a\n- b\n# c\n", "license: mit\n# c\ntags:\n- new\n"),
    "folded text": ("license: >\n  a\n\ntags: new\n", "license: mit\n\ntags: new\n"),
    "nested namesake": ("x:\n  license: a\ny: |\n  b\n", "x:\n  license: a\ny: |\n  b\n" + ADDED),
    "indented": ("  a: b\n", "  a: b\n  license: mit\n  tags:\n  - new\n"),
    "flow mapping": ('{"tags": ["a"]}\n', '{"tags": ["a", new], license: mit}\n'),
    "empty mapping": ("{}\n", "{license: mit, tags: [new]}\n"),
    "other anchors": ("a: &x [no]\nb: *x\n", "a: &x [no]\nb: *x\n" + ADDED),
    "alias": ("a: &x\n- no\ntags: *x\n", "a: &x\n- no\ntags: [no, new]\nlicense: mit\n"),
    "anchors that change": (
        "license: &x gemma\ntags: &y\n- &z no\na: *x\nb: *y\nc: *z\n",
        "license: mit\ntags: &y\n- &z no\n- new\na: gemma\nb: [no]\nc: *z\n",
    ),
    "anchored first item": (
        "tags:\n- &z a\nc: *z\n",
        "tags:\n- &z a\n- new\nc: *z\nlicense: mit\n",
    ),
    "merge": (
        "a: &x {license: gemma, tags: [b]}\n<<: *x\n",
        "a: &x {license: gemma, tags: [b]}\n<<: *x\nlicense: mit\ntags:\n- b\n- new\n",
    ),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", EDITS)
def test_only_the_keys_that_were_asked_for_change(name, newline):
    before, after = (
        f"---\n{text}--- \n# Mine\n---\n".replace("\n", newline) for text in EDITS[name]
    )
    assert OPTIONS.add_metadata(before, {}) == after
    assert OPTIONS.add_metadata(after, {}) == after


def test_new_values_stay_text():
    tags = ["no", "1e3", "08", "a: b", "#x", "*y", "]", 'é"', "null"]
    card = CardSettings(tags=tags).add_metadata("# Mine", {})
    assert yaml.safe_load(card.split("---")[1]) == {"tags": tags}
    # These are strings to PyYAML, but numbers in YAML 1.2.
    assert '"1e3"' in card and '"08"' in card and card.endswith("---\n\n# Mine")


def test_default_license_is_not_mixed_with_another():
    imported = {"license": "other", "license_name": "theirs"}
    assert "license_name: theirs" in CardSettings().add_metadata("", imported)
    assert "theirs" not in CardSettings(license="mit").add_metadata("", imported)
    assert "theirs" not in CardSettings().add_metadata("---\nlicense: mit\n---\n", imported)


@pytest.mark.parametrize("where", ["card", "template"])
def test_pushed_card_keeps_its_bytes(where, export, hub, tmp_path):
    start = f"---\n{UNUSUAL}".replace("\n", "\r\n").encode()
    path = export / "README.md" if where == "card" else tmp_path / "template.md"
    path.write_bytes(start + b"---\r\n# Mine\r\n")
    options = ["--card-template", path] if where == "template" else []
    cli("push", export, REPO, "--license", "mit", "--no-verify", *options)
    card = hub.files(REPO)["README.md"]
    assert card.startswith(start) and b"license: mit\r\n" in card and b"Not verified" in card
    assert card.count(b"\n") == card.count(b"\r\n")


def _alias_bomb(line):
    return "a0: &a0 {x: y}\n" + "".join(line.format(n + 1, n) for n in range(60))


REFUSED = {
    "aliases": (_alias_bomb("a{0}: &a{0} [*a{1}, *a{1}]\n"), "too_large", "20,000 values"),
    "merges": (_alias_bomb("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}\n"), "too_large", "20,000 values"),
    "long aliased text": (
        f"license: &x {'a' * 100_000}\nb: [{'*x,' * 9000}]\n",
        "too_large",
        "20,000 values",
    ),
    "endless alias": ("tags: &x [*x]\n", "too_large", "20,000 values"),
    "many values": (f"a: [{'b,' * 400_000}]\n", "too_large", "20,000 values"),
    "long": ("#" * (1 << 20) + "\n", "too_large", "1 MiB"),
    "deep": (f"a: {'[' * 500_000}\n", "invalid_card", "YAML"),
    "broken": ("a: b: c\n", "invalid_card", "line 2"),
    "no keys": ("- a\n", "invalid_card", "keys"),
    "explicit key": ("? license\n: gemma\n", "uneditable_card", "model card"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_metadata_is_refused(name):
    text, code, detail = REFUSED[name]
    with raises_refusal(code) as raised:
        OPTIONS.add_metadata(f"---\n{text}---\n", {})
    assert detail in raised.value.cause


def test_digest_is_the_one_that_earlier_releases_stored():
    settings = CardSettings("mit", ["lab/base"], ["a"], "# Card", {"LICENSE": b"Terms"})
    assert settings.digest == "667655143b52118e4880a1466580fa022c76bb82042f57134b0dea0b9bb8c182"
    assert CardSettings().digest == ""


@pytest.mark.parametrize("marker", [BEGIN, END, "{{", "{{ a", "---\nx"])
def test_text_between_stray_markers_is_kept(marker):
    template = f"Mine {marker}" * 25_000
    card = Card(REPO, "main", CardSettings(template=template)).without_model()
    assert card.endswith(f"{template}\n\n{BEGIN}\n\n{END}\n")
    updated = Card(REPO, "main", CardSettings(), ["step1"]).for_steps("step1", ModelUsage(), card)
    assert template in updated and "[step1]" in updated


@pytest.mark.parametrize(
    ("source", "said", "not_said"),
    [
        ({}, "Converted from", "borrowed"),
        ({"borrowed": True}, "borrowed from its base model", "chat template"),
        ({"borrowed": True, "preset": "olmo3_7B"}, "the preset olmo3_7B,", "base model"),
        ({"base_chat_template": True}, "chat template is the base model's", "borrowed"),
    ],
)
def test_card_says_what_was_borrowed(source, said, not_said, export, hub):
    names = ["secret/run/step1", "secret\\step2"]
    with editing(export / "parity_receipt.json") as receipt:
        receipt["source"] |= source
        receipt["source"]["ingredients"] = [{"name": name, "weight": 0.5} for name in names]
    push(export, REPO)
    card = hub.files(REPO)["README.md"].decode()
    assert said in card and not_said not in card
    assert "| step1 | 0.5 |\n| step2 | 0.5 |" in card and "secret" not in card
