"""Object stores, their credentials, and private certificate authorities."""

import json
import os
import shutil
import ssl
from datetime import UTC, datetime

import boto3
import pytest
import trustme
from moto.server import ThreadedMotoServer

from olmo_hybrid.checkpoint.storage import buckets, remote, transport
from olmo_hybrid.convert import convert
from tests.servers.base import Server
from tests.servers.files import FileServer
from tests.support import assert_same_tensors, cli, contents, refused, weights

PROFILE = "[{}]\naws_access_key_id=dummy-of-profile\naws_secret_access_key=dummy\n"


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for name in transport.CERTIFICATE_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bucket(hybrid, tmp_path):
    shutil.copytree(hybrid.parent, tmp_path / "models" / "run")
    with FileServer(tmp_path) as server:
        yield server


def test_s3(hybrid, verified, out, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="models")
        for name, data in contents(hybrid.parent).items():
            client.put_object(Bucket="models", Key=f"my run/{name}", Body=data)
        convert("s3://models/my run/step300", out)
        error = refused("inspect", "s3://models/step1")
        assert error["code"] == "no_weights" and "s3://models/step1" in error["cause"]
    finally:
        server.stop()
    assert_same_tensors(weights(out), weights(verified))


@pytest.mark.parametrize("scheme", ["s3", "r2", "weka"])
@pytest.mark.parametrize("endpoint", ["variable", "profile"])
def test_profiles_and_endpoints(scheme, endpoint, bucket, monkeypatch, tmp_path):
    own = f"endpoint_url={bucket.url}" if endpoint == "profile" else ""
    (tmp_path / "aws").write_text(PROFILE.format("profile lab") + own)
    monkeypatch.setenv(f"{scheme.upper()}_PROFILE", "lab")
    if scheme != "s3":
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    if endpoint == "variable":
        monkeypatch.setenv(f"{scheme.upper().replace('S3', 'AWS')}_ENDPOINT_URL", bucket.url)
    elif scheme == "s3":
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        # Were the profile's endpoint dropped, the request would still stay on loopback.
        monkeypatch.setenv("HTTPS_PROXY", bucket.url)
    assert "converts" in cli("inspect", f"{scheme}://models/run/step300")
    assert all("dummy-of-profile" in login for login in bucket.logins)


def test_missing_settings_are_named(monkeypatch):
    error = refused("inspect", "r2://models/step1")
    assert error["code"] == "invalid_credentials"
    assert "R2_PROFILE and R2_ENDPOINT_URL" in error["cause"]
    monkeypatch.setenv("WEKA_PROFILE", "absent")
    error = refused("inspect", "weka://models/step1")
    assert error["code"] == "invalid_credentials" and "(absent)" in error["cause"]


@pytest.mark.parametrize("scheme", ["https", "s3"])
@pytest.mark.parametrize("variable", [None, *transport.CERTIFICATE_VARIABLES])
def test_private_authority(scheme, variable, hybrid, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    with FileServer(hybrid.parent.parent, tls=tls) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        root = "s3:/" if scheme == "s3" else server.url
        said = cli("inspect", f"{root}/{hybrid.parent.name}/step300", status=0 if variable else 2)
    assert ("converts" if variable else "SSL_CERT_FILE") in said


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


class TokenService(Server):
    lifetimes = (3600,)

    def answer(self, request):
        request.body()
        number = min(len(self.requests), len(self.lifetimes)) - 1
        token = {"access_token": f"token{number}", "expires_in": self.lifetimes[number]}
        request.reply(200, json.dumps(token | {"token_type": "Bearer"}).encode())


@pytest.fixture
def token_service(bucket, monkeypatch, tmp_path):
    (tmp_path / "subject").write_text("dummy")
    with TokenService() as service:
        identity = {
            "type": "external_account",
            "audience": "dummy",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": service.url,
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "identity.json").write_text(json.dumps(identity))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "identity.json"))
        monkeypatch.setenv("GOOGLE_BASE_URL", bucket.url)
        monkeypatch.setenv("HTTPS_PROXY", bucket.url)
        yield service


def test_workload_identity(bucket, token_service):
    cli("inspect", "gs://models/run/step300")
    assert bucket.logins == {"Bearer token0"}


def test_workload_identity_that_gives_no_token(token_service):
    token_service.fail(".", *[400] * 9)
    error = refused("inspect", "gs://models/run/step300")
    assert error["code"] == "invalid_credentials" and "identity.json" in error["cause"]


def test_google_token_is_renewed(bucket, token_service):
    # The first is fetched only to check the credentials.
    token_service.lifetimes = (3600, 0, 3600)
    cli("inspect", "gs://models/run/step300")
    assert bucket.logins == {"Bearer token1", "Bearer token2"}


class Refusing(FileServer):
    """Answers the first requests with errors in S3's own format."""

    errors = ()

    def answer(self, request):
        with self.lock:
            error, self.errors = self.errors[:1], self.errors[1:]
        if not error:
            return super().answer(request)
        status, code = error[0]
        body = f"<Error><Code>{code}</Code><Message>No.</Message><Token-0>secret</Token-0></Error>"
        request.reply(status, body.encode(), {"Content-Type": "application/xml"})


@pytest.fixture
def refusing(hybrid, monkeypatch, tmp_path):
    shutil.copytree(hybrid.parent, tmp_path / "models" / "run")
    with Refusing(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(
    "error",
    [
        (400, "ExpiredToken"),
        (403, "InvalidAccessKeyId"),
        (403, "RequestTimeTooSkewed"),
        (404, "NoSuchBucket"),
    ],
)
def test_error_code_is_named_at_once(scheme, error, refusing):
    refusing.errors = [error] * 99
    said = cli("inspect", f"{scheme}://models/run/step300", status=2)
    assert error[1] in said and "secret" not in said and len(refusing.requests) == 1


def test_codes_that_aws_retries_are_retried(refusing):
    refusing.errors = [(400, "RequestTimeout"), (503, "SlowDown"), (403, "RequestThrottled")]
    assert "converts" in cli("inspect", "s3://models/run/step300")
    refusing.errors = [(400, "RequestTimeout")] * 99
    assert "RequestTimeout" in cli("inspect", "s3://models/run/step300", status=2)


def test_aws_credentials_are_never_kept_past_their_end(monkeypatch):
    """botocore may hand out credentials that have only this long to live."""
    from botocore.credentials import RefreshableCredentials

    options = {}
    monkeypatch.setattr(buckets, "S3Store", lambda bucket, **given: options.update(given))
    remote.RemoteFolder("s3://models/run")
    promised = options["credential_provider"]()["expires_at"] - datetime.now(UTC)
    assert promised.total_seconds() < RefreshableCredentials._mandatory_refresh_timeout
