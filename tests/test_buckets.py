"""Object stores, their credentials, and private certificate authorities."""

import json
import os
import shutil
import ssl

import boto3
import pytest
import trustme
from moto.server import ThreadedMotoServer

from olmo_hybrid.checkpoint.storage import certificates, remote
from olmo_hybrid.convert import convert
from tests.servers.base import Server
from tests.servers.files import FileServer
from tests.support import assert_same_tensors, cli, contents, weights

PROFILE = "[{}]\naws_access_key_id=dummy-of-profile\naws_secret_access_key=dummy\n"


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for name in certificates.VARIABLES:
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
        assert "s3://models/step1 has no" in cli("inspect", "s3://models/step1", status=2)
    finally:
        server.stop()
    assert_same_tensors(weights(out), weights(verified))


@pytest.mark.parametrize("scheme", ["s3", "r2", "weka"])
@pytest.mark.parametrize("endpoint", ["variable", "profile"])
def test_profiles_and_endpoints(scheme, endpoint, bucket, monkeypatch, tmp_path):
    own = f"endpoint_url={bucket.url}" * (endpoint == "profile")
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
    assert "R2_PROFILE and R2_ENDPOINT_URL" in cli("inspect", "r2://models/step1", status=2)
    monkeypatch.setenv("WEKA_PROFILE", "absent")
    assert "(absent) could not be found" in cli("inspect", "weka://models/step1", status=2)


@pytest.mark.parametrize("scheme", ["https", "s3"])
@pytest.mark.parametrize("variable", [None, *certificates.VARIABLES])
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
    def answer(self, request):
        request.body()
        token = {"access_token": "exchanged", "expires_in": 3600, "token_type": "Bearer"}
        request.reply(200, json.dumps(token).encode())


@pytest.mark.parametrize("works", [True, False])
def test_workload_identity(works, bucket, monkeypatch, tmp_path):
    (tmp_path / "subject").write_text("dummy")
    with TokenService() as service:
        service.fail(".", *[400] * 9 * (not works))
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
        said = cli("inspect", "gs://models/run/step300", status=0 if works else 2)
    assert bucket.logins == {"Bearer exchanged"} if works else "workload-identity" in said
