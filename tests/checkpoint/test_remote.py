"""Checkpoints behind http(s):// and hf:// URLs: retries, redirects, proxies and secrets."""

import base64
import traceback
from collections import Counter
from types import SimpleNamespace

import pytest

from olmo_hybrid.checkpoint import Refusal, retries
from olmo_hybrid.checkpoint.storage import remote
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.convert import convert
from tests.servers.files import FileServer, Resolver
from tests.servers.hub import TOKEN
from tests.support import assert_same_tensors, cli, contents, refused, weights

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
def test_temporary_faults_are_retried(fault, hybrid, verified, out):
    with FileServer(hybrid.parent) as server:
        server.fail("distcp", *[fault] * 5)
        convert(f"{server.url}/step300", out)
    assert not server.faults
    assert_same_export(out, verified)


def test_retries_are_bounded(hybrid, out):
    with FileServer(hybrid.parent) as server:
        server.fail(".", *[503] * 100)
        error = refused("convert", f"{server.url}/step300", out)
    assert error["code"] == "network_error" and "HTTP 503" in error["cause"]
    assert len(server.requests) == remote.ATTEMPTS


@pytest.mark.parametrize("code", ["not_found", "truncated_file", "no_range_requests"])
def test_remote_damage_is_named(code, step, out):
    shard = step / "model_and_optim" / "__0_0.distcp"
    if code == "not_found":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:9000])
    with FileServer(step.parent) as server:
        server.honours_ranges = code != "no_range_requests"
        assert refused("convert", f"{server.url}/step300", out)["code"] == code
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
        shown += cli("parity", hybrid, url) + cli("diff", hybrid, url)
        shown += cli("convert", hybrid, url, status=2)
        for fault in (403, 500, "drop"):
            server.fail("distcp", *[fault] * 500)
            with pytest.raises(Refusal) as refusal:
                convert(url, tmp_path / "failed")
            shown += "".join(traceback.format_exception(refusal.value))
            server.faults.clear()
    assert "hush" not in shown
    assert not any(b"hush" in data for data in contents(tmp_path).values())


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
    assert str(ParsedLocation(url)) == shown


def test_unknown_scheme(out):
    error = refused("convert", "ftp://127.0.0.1/step1", out)
    assert error["code"] == "invalid_location" and "ftp://" in error["cause"]


@pytest.mark.parametrize("spelling", ["hf://buckets/lab/runs", "{}/buckets/lab/runs/resolve"])
def test_bucket_is_asked_once_for_each_file_and_alone_gets_the_token(
    spelling, hybrid, verified, out, monkeypatch
):
    with Resolver(hybrid.parent) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        convert(f"{spelling.format(hub.url)}/step300", out)
    assert_same_export(out, verified)
    shards = Counter(path for _, path in hub.requests if path.endswith(".distcp"))
    assert set(shards.values()) == {1} and len(hub.requests) < len(shards) + 30
    assert (hub.logins, hub.storage.logins) == ({f"Bearer {TOKEN}"}, {None})


@pytest.mark.parametrize(
    ("written", "sent"), [("v1%2Fa", "v1%2Fa"), ("refs/pr/12", "refs%2Fpr%2F12")]
)
def test_checkpoint_in_a_hub_repo(written, sent, hybrid, verified, out, monkeypatch):
    with Resolver(hybrid.parent, f"/lab/runs/resolve/{sent}") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        convert(f"hf://lab/runs@{written}/step300", out)
    assert_same_export(out, verified)


def test_expired_redirects_are_renewed_and_other_hosts_get_no_token(hybrid, verified, out):
    with Resolver(hybrid.parent, "") as other:
        other.storage.expires_after = 40
        convert(f"{other.url.replace('//', '//me:hush@')}/step300", out)
    assert_same_export(out, verified)
    assert other.storage.key == 1 and other.storage.logins == {None}
    assert [login.split()[0] for login in other.logins] == ["Basic"]


def test_all_threads_wait_out_a_limit_together(hybrid, verified, out):
    with FileServer(hybrid.parent) as server:
        server.fail("distcp", (429, "Slow down", {"Retry-After": 1}))
        said = cli("convert", f"{server.url}/step300", out)
    assert said.count("has asked us to wait. Going on in 1 s") == 1
    assert_same_export(out, verified)


def test_rate_limiter_also_pauses_other_threads(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries, "pause", lambda s: setattr(clock, "now", clock.now + s))
    limiter = retries.RateLimiter("server")
    assert limiter.close(25) and limiter.close(5)
    assert retries.retried(lambda: clock.now, (), None, 1, 0, limiter) == 25
    closed = [limiter.wait() or limiter.close(1) for _ in range(retries.MAX_FAILED_WAITS + 1)]
    assert closed == [True] * retries.MAX_FAILED_WAITS + [False]


def test_small_files_need_no_range(hybrid, verified, out):
    with FileServer(hybrid.parent) as server:
        server.honours_ranges = False
        paths = {"config": "step300/config.json", "tokenizer": "tokenizer"}
        convert(hybrid, out, **{key: f"{server.url}/{path}" for key, path in paths.items()})
    assert_same_tensors(weights(out), weights(verified))
    assert contents(out)["tokenizer.json"] == contents(verified)["tokenizer.json"]


def test_file_urls(step, verified, tmp_path):
    run = step.parent.rename(tmp_path / "my run")
    cli("convert", (run / "step300").as_uri(), (tmp_path / "out").as_uri(), "--parity")
    cli("series", run.as_uri(), tmp_path / "series")
    for out in (tmp_path / "out", tmp_path / "series" / "step300"):
        assert_same_tensors(weights(out), weights(verified))


def test_proxy_variables(hybrid, monkeypatch):
    with FileServer(hybrid.parent) as proxy, FileServer(hybrid) as unused:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert "converts" in cli("inspect", f"{unused.url}/step300")
    assert proxy.requests and not unused.requests
