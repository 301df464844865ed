"""`push`: what is uploaded, what is refused, and what stays on the branch."""

import re

import pytest

from olmo_hybrid.checkpoint.errors import FatalError
from olmo_hybrid.convert import convert
from olmo_hybrid.hub import push
from olmo_hybrid.hub.branch import Branch, check_card, full_repo_id
from olmo_hybrid.hub.card_settings import CardSettings
from olmo_hybrid.hub.repo import ATTEMPTS
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.report.receipt import load_receipt
from tests.servers.hub import TOKEN
from tests.support import cli, contents, editing, fixture, raises_refusal, read_json, refused

REPO = "lab/model"


def card(hub, revision="main"):
    return hub.files(REPO, revision)["README.md"].decode()


def commits(hub, branch="main"):
    return hub.repos[REPO].branches[branch].history()


@pytest.mark.quick
def test_one_private_commit_with_only_the_model(hybrid, export, hub):
    (export / "train.log").write_text("private")
    printed = cli("push", export, REPO)
    assert hub.repos[REPO].private and len(commits(hub)) == 2
    remote, local = hub.files(REPO), contents(export)
    assert (
        local.keys() - remote.keys() == {"train.log", "olmo_hybrid_manifest.json"}
        and "train.log" in printed
    )
    assert all(remote[name] == local[name] for name in local.keys() & remote.keys())
    for words in ("`olmo_hybrid`", "| Training step | 300 |", "bfloat16", "| blocks.3 |"):
        assert words in card(hub)
    published = card(hub) + remote["parity_receipt.json"].decode()
    assert not re.search(
        f"(?i)licen[sc]e|{TOKEN}|{hybrid.parent.name}|{export.parent.name}|runs/|tokens.npy",
        published,
    )
    cli("push", export, REPO)
    assert len(commits(hub)) == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hybrid-fla", {}),
        ("hybrid-fla", {"no_tokenizer": True}),
        ("hybrid-postnorm", {"custom_code": True}),
    ],
)
def test_the_cards_example_runs_from_the_hub(name, options, hub, out, capsys):
    convert(fixture(name), out, max_shard_size="300KB", **options)
    parity(fixture(name), out)
    push(out, REPO, revision="stage1/step-300", public=True)
    assert not hub.repos[REPO].private
    example = re.search(r"```python\n(.*?)```", card(hub, "stage1/step-300"), re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.startswith(
        "tensor" if "no_tokenizer" in options else "Language models are"
    )


def _touch_weights(source, export):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.norm.weight"][0] += 1


UNVERIFIED = {
    "no parity receipt": lambda source, export: (export / "parity_receipt.json").unlink(),
    "model.safetensors changed": _touch_weights,
    "tokenizer.json changed": lambda source, export: (export / "tokenizer.json").unlink(),
    "modeling_x.py changed": lambda source, export: (export / "modeling_x.py").write_text(""),
    "run failed": lambda source, export: (_touch_weights(source, export), parity(source, export)),
    "looser atol": lambda source, export: parity(source, export, atol=0.1),
    "looser isolated_rtol": lambda source, export: parity(source, export, isolated_rtol=1e-3),
    "shorter input": lambda source, export: parity(source, export, length=60),
    "did not check the weights": lambda source, export: parity(source, export, check_weights=False),
    "damaged": lambda source, export: (export / "parity_receipt.json").write_text('{"version": 1}'),
    "format version 2": lambda source, export: (export / "parity_receipt.json").write_text(
        '{"version": 2}'
    ),
}


@pytest.mark.parametrize("reason", UNVERIFIED)
@pytest.mark.quick
def test_unverified_export_is_refused_before_any_request(reason, hybrid, export, hub):
    UNVERIFIED[reason](hybrid, export)
    error = refused("push", export, REPO)
    assert error["code"] == "unverified_export" and reason in error["cause"]
    assert f"olmo-hybrid parity SOURCE {export}" in error["next_step"]
    assert not hub.requests


def test_no_verify_says_so_and_withdraws_the_receipt(export, hub):
    push(export, REPO)
    cli("push", export, REPO, "--no-verify")
    assert "Not verified" in card(hub) and "blocks.3" not in card(hub)
    assert "parity_receipt.json" not in hub.files(REPO)


def test_dry_run_and_bad_names_make_no_request(export, hub):
    assert "model.safetensors" in cli("push", export, REPO, "--dry-run")
    assert refused("push", export, "a/b/c")["code"] == "invalid_repo_id"
    error = refused("push", export, REPO, "--revision", 'x")\nimport os')
    assert error["code"] == "invalid_branch"
    assert not hub.requests


def test_stale_model_files_go_and_others_stay(export, hub):
    stale = [
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "vocab.json",
        "modeling_old.py",
        "pytorch_model.bin",
    ]
    kept = {
        "LICENSE": b"ours",
        "evals/config.json": b"{}",
        "train.py": b"",
        "model_fp8.safetensors": b"x",
    }
    hub.put(REPO, dict.fromkeys(stale, b"old") | kept)
    assert push(export, REPO).removed == sorted(stale)
    assert kept.items() <= hub.files(REPO).items() and not hub.files(REPO).keys() & set(stale)
    assert len(commits(hub)) == 3


@pytest.mark.parametrize("where", ["local", "remote"])
def test_users_card_is_kept(where, export, hub):
    own = b"---\r\nlicense: mit\r\n---\r\n# Mine\r\n"
    if where == "local":
        (export / "README.md").write_bytes(own)
    else:
        hub.put(REPO, {"README.md": own})
    push(export, REPO)
    assert hub.files(REPO)["README.md"] == own
    push(export, REPO, verify=False)
    assert "# Mine" in card(hub) and "Not verified" in card(hub)
    push(export, REPO)
    assert card(hub).split() == own.decode().split()


def test_edits_around_our_section_survive(export, hub):
    push(export, REPO, verify=False)
    hub.put(REPO, {"README.md": (card(hub) + "\n## Evaluation\n").encode()})
    push(export, REPO)
    assert (
        card(hub).endswith("## Evaluation\n")
        and "blocks.3" in card(hub)
        and "Not verified" not in card(hub)
    )


def test_text_from_a_receipt_stays_text(export, hub):
    with editing(export / "parity_receipt.json") as receipt:
        receipt["versions"]["torch"] = "<img src=x> [a](b)"
    push(export, REPO)
    assert "<img" not in card(hub) and "](" not in card(hub)


@pytest.mark.parametrize("squashed", [False, True])
def test_interrupted_branch_never_serves_mains_weights(squashed, hybrid, export, hub, out):
    push(export, REPO)
    if squashed:
        hub.repos[REPO].branches["main"].parent = None
    convert(hybrid, out, dtype="float32")
    parity(hybrid, out)
    hub.fail("PUT /lfs", 400)
    with raises_refusal("hub_error") as refusal:
        push(out, REPO, revision="step2")
    assert "secret" not in str(refusal.value)
    assert "model.safetensors" not in hub.files(REPO, "step2")
    push(out, REPO, revision="step2")
    assert hub.files(REPO, "step2")["model.safetensors"] == contents(out)["model.safetensors"]
    assert hub.files(REPO)["model.safetensors"] == contents(export)["model.safetensors"]


def test_shards_of_any_name_are_verified_and_pushed(hybrid, hub, out):
    convert(hybrid, out, max_shard_size="400KB")
    usual = "model-00001-of-00002.safetensors"
    (out / usual).rename(out / "first.safetensors")
    index = out / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(usual, "first.safetensors"))
    assert parity(hybrid, out).passed
    assert "first.safetensors" in push(out, REPO).files


@pytest.mark.quick
def test_remote_hashes_are_compared(export, hub):
    hub.fail("/commit/", "corrupt")
    error = refused("push", export, REPO)
    assert error["code"] == "upload_mismatch"
    assert "model.safetensors on lab/model@main" in error["cause"]


@pytest.mark.parametrize(
    ("request_", "fault"),
    [
        ("repos/create", 429),
        ("/refs", "drop"),
        ("validate-yaml", 503),
        ("/commit/", 500),
        ("/commit/", "lose reply"),
    ],
)
def test_temporary_faults_are_retried(request_, fault, export, hub):
    hub.fail(request_, fault)
    push(export, REPO)
    assert not hub.faults and len(commits(hub)) == 2


@pytest.mark.parametrize(
    ("status", "tries", "code", "advice"),
    [
        (401, 1, "invalid_token", "hf auth login"),
        (403, 1, "access_denied", "write token"),
        (503, ATTEMPTS, "network_error", "later"),
    ],
)
def test_lasting_faults_get_a_clear_message(status, tries, code, advice, export, hub):
    hub.fail("/commit/", *[status] * 20)
    error = refused("push", export, REPO)
    assert error["code"] == code and advice in error["next_step"]
    assert len(hub.faults) == 20 - tries


def test_missing_token(export, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    error = refused("push", export, REPO)
    assert error["code"] == "missing_token" and "HF_TOKEN" in error["next_step"]
    assert not hub.requests


def test_bare_name_goes_to_the_users_namespace_and_tags_are_safe(export, hub):
    assert push(export, "model").repo_id == "tester/model"
    assert '"tester/model"' in hub.files("tester/model")["README.md"].decode()
    hub.repos["tester/model"].tags["v1"] = hub.repos["tester/model"].branches["main"]
    error = refused("push", export, "model", "--revision", "v1")
    assert error["code"] == "invalid_branch" and "tag" in error["cause"]


def test_receipt_has_hashes_identity_and_figures(export):
    receipt = read_json(export / "parity_receipt.json")
    assert receipt["version"] == 1 and receipt["files"].keys() == contents(export).keys() - {
        "parity_receipt.json",
        "olmo_hybrid_manifest.json",
    }
    assert len(receipt["source"]["identity"]) == 64 and receipt["points"][-1]["name"] == "logits"


def test_branch_reports_what_it_holds_and_creates_nothing(export, hub):
    receipt = load_receipt(export)
    files = receipt.files
    branch = Branch(REPO, "step1")
    assert not branch.has_exactly(files) and branch.receipt() is None
    assert full_repo_id("model") == "tester/model" and not hub.repos
    push(export, REPO)
    assert not branch.has_exactly(files) and branch.receipt() is None
    assert hub.repos[REPO].branches.keys() == {"main"}

    push(export, REPO, revision="step1")
    hub.put(REPO, {"notes.txt": b""}, "step1")
    assert branch.has_exactly(files) and branch.receipt() == receipt
    for name in ("model.safetensors", "config.json", "vocab.json"):
        assert not branch.has_exactly(files | {name: "0" * 64})
    hub.put(REPO, {"modeling_other.py": b""}, "step1")
    assert not branch.has_exactly(files)


def test_rejected_card_creates_and_uploads_nothing(export, hub):
    error = refused("push", export, REPO, "--license", "apache2")
    assert error["code"] == "card_rejected" and '"license" must be one of' in error["cause"]
    with raises_refusal("card_rejected") as raised:
        check_card(REPO, CardSettings(license="apache2"))
    assert isinstance(raised.value, FatalError)
    assert not hub.repos

    hub.put(REPO, {"README.md": b"---\nlicense: mine\n---\n"})
    assert refused("push", export, REPO)["code"] == "card_rejected"
    cli("push", export, REPO, "--revision", "step1", "--license", "apache2", status=2)
    assert hub.repos[REPO].branches.keys() == {"main"}
    assert not any("preupload" in path or "/lfs" in path for _, path in hub.requests)


def test_repo_is_created_only_if_it_is_missing(export, hub):
    push(export, "model")
    push(export, "model", revision="step1")
    assert hub.requests.count(("POST", "/api/repos/create")) == 1
