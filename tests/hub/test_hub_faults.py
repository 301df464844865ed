"""Pushing over Xet, and a Hub that denies, limits or stalls."""

import os

import pytest
from huggingface_hub import constants

from olmo_hybrid.checkpoint import retries
from olmo_hybrid.checkpoint.storage import hub_session
from olmo_hybrid.hub import branch as hub_branch
from olmo_hybrid.hub.repo import ATTEMPTS
from tests.support import cli, contents, refused

REPO = "lab/model"
HOURLY = "You have exceeded the rate limit for repository commits (128 per hour)."


@pytest.fixture
def xet(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    # A fresh session with an empty cache, so that every chunk is sent.
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    hub_branch.abort_xet_session()
    return hub


@pytest.mark.parametrize("fault", [None, 503, "drop"])
def test_push_over_xet(fault, export, xet):
    if fault:
        xet.fail("xorbs", *[fault] * 8)
    cli("push", export, REPO)
    assert xet.files(REPO)["model.safetensors"] == contents(export)["model.safetensors"]
    assert not xet.faults and not any("/lfs/" in path for _, path in xet.requests)


@pytest.mark.parametrize("transfer", ["xet", "hub"])
def test_bytes_that_differ_from_the_receipt_are_not_committed(
    transfer, export, request, monkeypatch
):
    hub, weights = request.getfixturevalue(transfer), export / "model.safetensors"
    upload = hub_branch.Branch._upload

    def upload_from_a_failing_disk(branch, additions):
        before, data = weights.stat(), bytearray(weights.read_bytes())
        data[-1] ^= 1
        weights.write_bytes(data)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        upload(branch, additions)

    monkeypatch.setattr(hub_branch.Branch, "_upload", upload_from_a_failing_disk)
    error = refused("push", export, REPO)
    assert error["code"] == "source_changed" and "model.safetensors" in error["cause"]
    assert "model.safetensors" not in hub.files(REPO)


@pytest.mark.parametrize("where", ["xet-write-token", "v1/xorbs", "v1/shards"])
def test_denial_over_xet_is_not_retried(where, export, xet):
    xet.fail(where, *[(403, "Private repository storage limit reached")] * 20)
    error = refused("push", export, REPO)
    assert error["code"] == "access_denied" and "403" in error["cause"]
    assert ("storage limit reached" in error["cause"]) == (where == "xet-write-token")
    assert sum("/preupload/" in path for _, path in xet.requests) == 1


def test_stalled_xet_upload_times_out_and_is_retried(export, xet, monkeypatch):
    monkeypatch.setattr(hub_branch, "UPLOAD_SECONDS", 3)
    monkeypatch.setattr(hub_branch, "_SLOWEST_BYTES_PER_SECOND", 1e12)
    xet.fail("v1/shards", "stall")
    cli("push", export, REPO)
    assert not xet.faults and "model.safetensors" in xet.files(REPO)


@pytest.mark.parametrize("where", ["repos/create", "/api/models/lab/model$", "/commit/"])
def test_no_call_hangs(where, export, hub, monkeypatch):
    monkeypatch.setattr(hub_session, "TIMEOUT_SECONDS", 1)
    hub.fail(where, "stall")
    cli("push", export, REPO)
    assert not hub.faults and "model.safetensors" in hub.files(REPO)


@pytest.mark.parametrize(
    ("words", "headers", "seconds"),
    [
        (f"{HOURLY} You can retry this action in about 1 hour.", {}, 3600),
        (f"{HOURLY} You can retry this action in 12 minutes.", {"RateLimit": '"api";r=9;t=5'}, 720),
        (HOURLY, {}, 600),
        ("Slow down", {"RateLimit": '"api";r=0;t=40'}, 41),
        (HOURLY, {"Retry-After": 1800}, 1800),
    ],
)
def test_limits_are_waited_out(words, headers, seconds, export, hub, monkeypatch):
    waits = []
    monkeypatch.setattr(retries.RateLimiter, "close", lambda _, asked: waits.append(asked) or True)
    hub.fail("/commit/", *[(429, words, headers)] * (ATTEMPTS + 1))
    cli("push", export, REPO)
    assert waits == [seconds] * (ATTEMPTS + 1)


@pytest.mark.parametrize(
    ("status", "headers", "code"),
    [
        (400, {}, "hub_error"),
        (500, {}, "network_error"),
        (429, {"Retry-After": 100_000}, "rate_limited"),
    ],
)
def test_the_servers_message_is_kept(status, headers, code, export, hub):
    hub.fail("/commit/", *[(status, "Our own reason", headers)] * 20)
    error = refused("push", export, REPO)
    assert error["code"] == code and "Our own reason" in error["cause"]
