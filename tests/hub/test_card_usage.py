"""What the model card tells users, and that its examples run."""

import re

import pytest

from olmo_hybrid.hub import push
from olmo_hybrid.hub.card import BEGIN, END, Card
from olmo_hybrid.hub.card_parity import UNVERIFIED
from olmo_hybrid.hub.card_settings import CardSettings
from tests.support import editing, read_json

REPO = "lab/model"


def card(hub, branch="main"):
    return hub.files(REPO, branch)["README.md"].decode()


def test_card_says_what_the_model_needs_and_its_examples_run(export, hub, capsys):
    push(export, REPO, revision="step1")
    push(export, REPO, revision="step2")
    text = card(hub, "step1")
    length = read_json(export / "config.json")["max_position_embeddings"]
    assert f"| Context length | {length:,} tokens |" in text
    assert "needs transformers 5.3 or later" in text and "**Isolated**" in text
    assert "| vLLM | 0.32 to 0.34 | cannot load |" in text
    assert "pip uninstall flash-linear-attention" in text and "sys.modules" not in text

    plain, chat, branches = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    names = {}
    exec(plain, names)
    assert capsys.readouterr().out.startswith("Language models are")
    exec(chat, names)
    assert "What is a language model?" in names["tokenizer"].decode(names["output"][0])
    assert names["output"].shape[1] > names["inputs"].input_ids.shape[1]
    exec(branches, names)
    assert "'step2'" in capsys.readouterr().out

    assert not push(export, REPO, revision="step1").changed
    push(export, REPO)
    assert re.findall(r"- \[(\w+)\]", card(hub)) == ["step1", "step2"]


def test_card_leaves_out_what_the_model_lacks(export, hub):
    (export / "chat_template.jinja").unlink()
    with editing(export / "config.json") as config:
        config["max_position_embeddings"] = "<b>long</b>"
        config["auto_map"] = {"AutoModel": "mine.Model"}
    push(export, REPO, verify=False)
    assert "| Context length | not recorded |" in card(hub)
    for absent in ("apply_chat_template", "Other branches", "Where it runs", "needs transformers"):
        assert absent not in card(hub)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_list_of_branches_is_renewed(newline):
    def renewed(text, *branches):
        return Card(REPO, "main", CardSettings(), branches).with_current_branches(text)

    ours = f"## Other branches\n{BEGIN}\n\nModel\n\n{END}\nMine\n".replace("\n", newline)
    listed = renewed(renewed(ours, "old"), "step10", "step9", "<b>")
    assert re.findall(r"- \[(.*)\]", listed) == ["&#60;b&#62;", "step9", "step10"]
    assert listed.count("\n") == listed.count(newline) and renewed(listed) == ours
    for own in ("# Mine\n", f"# Mine\n\n{BEGIN}\n{UNVERIFIED}\n{END}\n".replace("\n", newline)):
        assert renewed(own, "step1") == own
