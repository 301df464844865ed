"""Isolate the tests from real services, and define the fixtures that many files share."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.servers.hub import HubServer, client_environment

# Libraries read the environment on import. No test may find real credentials or a real service.
assert "huggingface_hub.constants" not in sys.modules, "it would ignore the mock Hub's address"
# A pytest-xdist worker inherits the changes, so the original environment is saved in a variable.
os.environ.setdefault("OUTSIDE_ENVIRONMENT", json.dumps(dict(os.environ)))
_HOME = Path(tempfile.mkdtemp(prefix="olmo-hybrid-tests-"))
_HUB = HubServer(_HOME)
for name in list(os.environ):
    if name.startswith(("AWS_", "GOOGLE_", "HF_", "R2_", "S3_", "STORAGE_", "WEKA_")):
        del os.environ[name]
os.environ |= client_environment(_HUB.url, _HOME / "hf")
os.environ |= {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_ENDPOINT_URL": _HUB.url,
    "AWS_EC2_METADATA_DISABLED": "true",
    "OLMO_HYBRID_DEBUG": "1",
    # The models are tiny, and the tests run side by side.
    "OMP_NUM_THREADS": "1",
}
pytest.register_assert_rewrite("tests.support")


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture
def hub(monkeypatch):
    """An empty mock Hub. Failed requests to it are retried without a wait."""
    monkeypatch.setattr("olmo_hybrid.hub.repo.FIRST_WAIT_SECONDS", 0)
    for state in (_HUB.repos, _HUB.requests, _HUB.faults):
        state.clear()
    # The mock names each stored file by its SHA-256.
    for stored in _HOME.glob("?" * 64):
        stored.unlink()
    return _HUB


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A trained step of the 7B's recipe with 4 layers. Tests share it and must not change it."""
    from tests.support import save_current_schema

    return save_current_schema(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def step(hybrid, tmp_path):
    """A copy of `hybrid` that may be changed."""
    return shutil.copytree(hybrid.parent, tmp_path / "run") / hybrid.name


@pytest.fixture(scope="session")
def verified(hybrid, tmp_path_factory):
    """An export of `hybrid` that has passed parity. Tests share it and must not change it."""
    from olmo_hybrid.convert import convert
    from olmo_hybrid.parity import parity

    out = tmp_path_factory.mktemp("verified") / "export"
    convert(hybrid, out)
    assert parity(hybrid, out).passed
    return out


@pytest.fixture
def export(verified, tmp_path):
    """A bfloat16 export of `hybrid` with its receipt, which may be changed."""
    return shutil.copytree(verified, tmp_path / "export")


@pytest.fixture
def out(tmp_path):
    """A path that does not exist yet."""
    return tmp_path / "out"
