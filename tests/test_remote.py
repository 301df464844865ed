import base64
import json
import shutil
import traceback

import boto3
import pytest
from moto.server import ThreadedMotoServer

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.storage import remote
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.places import Place
from olmo_hybrid.convert import convert
from tests.servers.files import FileServer
from tests.support import assert_same_tensors, cli, contents, weights

SIGNATURE = "X-Signature=hush%2Fhush&Expires=1"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)


def assert_same_export(out, verified):
    assert contents(out).items() < contents(verified).items()


@pytest.mark.parametrize("piece", [1 << 22, 20_000])
def test_http_fetches_each_byte_once_and_in_parallel(piece, hybrid, verified, out, monkeypatch):
    monkeypatch.setattr(Folder, "piece_bytes", piece)
    with FileServer(hybrid.parent, delay=0.01) as server:
        convert(f"{server.url}/step300/", out)
    assert_same_export(out, verified)
    assert server.sent < 1.01 * sum(map(len, contents(hybrid.parent).values()))
    assert server.most_active > 1
    assert {method for method, _ in server.requests} == {"GET"}


def test_inspect_and_parity_with_spaces_in_the_url(step, export, tmp_path):
    step.parent.rename(tmp_path / "my rün")
    with FileServer(tmp_path) as server:
        assert "converts" in cli("inspect", f"{server.url}/my rün/step300/model_and_optim")
        cli("parity", f"{server.url}/my%20r%C3%BCn/step300", export)


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "cut"])
def test_passing_faults_are_retried(fault, hybrid, verified, out):
    with FileServer(hybrid.parent) as server:
        server.fail("distcp", *[fault] * 5)
        convert(f"{server.url}/step300", out)
    assert not server.faults
    assert_same_export(out, verified)


def test_retries_are_bounded(hybrid, out):
    with FileServer(hybrid.parent) as server:
        server.fail(".", *[503] * 100)
        assert "HTTP 503" in cli("convert", f"{server.url}/step300", out, status=2)
    assert len(server.requests) == remote.ATTEMPTS


@pytest.mark.parametrize("damage", ["missing", "truncated", "range requests"])
def test_remote_damage_is_named(damage, step, out):
    shard = step / "model_and_optim" / "__0_0.distcp"
    with FileServer(step.parent) as server:
        server.honours_ranges = damage != "range requests"
        shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:9000])
        assert damage in cli("convert", f"{server.url}/step300", out, status=2)
    assert not out.exists()


def test_credentials_are_sent_but_never_shown(hybrid, out, tmp_path):
    login = "Basic " + base64.b64encode(b"me:hush").decode()
    with FileServer(hybrid.parent, query=SIGNATURE, authorization=login) as server:
        url = f"{server.url.replace('//', '//me:hush@')}/step300?{SIGNATURE}"
        shown = cli("convert", url, out) + cli("inspect", url)
        shown += cli(
            "parity", url, out, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
        )
        shown += cli(
            "series",
            url.replace("/step300", ""),
            tmp_path / "series",
            "--steps",
            "300,400",
            status=2,
        )
        shown += cli("parity", hybrid, url, status=2) + cli("convert", hybrid, url, status=2)
        for fault in (403, 500, "drop"):
            server.fail("distcp", *[fault] * 500)
            with pytest.raises(Refusal) as refusal:
                convert(url, tmp_path / "failed")
            shown += "".join(traceback.format_exception(refusal.value))
            server.faults.clear()
    assert "hush" not in shown
    assert not any(b"hush" in data for data in contents(tmp_path).values())


@pytest.mark.parametrize("credentials", ["environment", "profile"])
def test_s3(credentials, hybrid, verified, out, monkeypatch, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="models")
        for name, data in contents(hybrid.parent).items():
            client.put_object(Bucket="models", Key=f"my run/{name}", Body=data)
        if credentials == "profile":
            (tmp_path / "aws").write_text(
                "[default]\naws_access_key_id=dummy\naws_secret_access_key=dummy"
            )
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        convert("s3://models/my run/step300", out)
        assert "s3://models/step1 has no" in cli("inspect", "s3://models/step1", status=2)
    finally:
        server.stop()
    assert_same_export(out, verified)


@pytest.mark.parametrize("emulator", [False, True])
def test_gs(emulator, hybrid, verified, out, monkeypatch, tmp_path):
    shutil.copytree(hybrid.parent, tmp_path / "models" / "run")
    with FileServer(tmp_path) as server:
        account = {"gcs_base_url": server.url, "disable_oauth": True}
        account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        monkeypatch.setenv(
            *(
                ("STORAGE_EMULATOR_HOST", server.url)
                if emulator
                else ("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
            )
        )
        convert("gs://models/run/step300", out)
    assert_same_tensors(weights(out), weights(verified))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:hu/sh@bucket/step1", "s3://bucket/step1"),
        ("https://token@host:8080/a@b/?sig=x@y", "https://host:8080/a@b"),
        ("https://me:p@ss@host/a?user=x@y#z", "https://host/a"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
    ],
)
def test_urls_are_shown_without_secrets(url, shown):
    assert str(Place(url)) == shown


def test_unknown_scheme(out):
    assert "ftp://" in cli("convert", "ftp://127.0.0.1/step1", out, status=2)
