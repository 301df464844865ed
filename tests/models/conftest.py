"""Float32 exports with bundled code, each beside the OLMo-core model that it came from."""

from functools import cache

import pytest

from olmo_hybrid.convert import convert
from tests import architectures as a
from tests.models.support import Subject
from tests.support import fixture


def _sliding_hybrid():
    """Every kind of attention mask, with a window that is shorter than the tests' documents."""
    sliding = a.attention(n_kv_heads=2, sliding_window=a.window(8))
    mixers = [a.delta_net(), sliding, a.delta_net(), a.attention(n_kv_heads=2)]
    return a.model(*(a.block(mixer, a.POST) for mixer in mixers))


@pytest.fixture(scope="session")
def subject_named(tmp_path_factory):
    """A function that returns the `Subject` of a name. Each is converted once."""

    @cache
    def subject_named(name):
        folder = tmp_path_factory.mktemp(name)
        step = a.save(_sliding_hybrid(), folder) if name == "sliding" else fixture(name)
        convert(step, folder / "export", dtype="float32", custom_code=True)
        return Subject(step, folder / "export")

    return subject_named


@pytest.fixture(params=["hybrid-postnorm", "kda-moe"])
def subject(request, subject_named):
    """The trained post-norm hybrid, and the trained OLMo 3.5."""
    return subject_named(request.param)


@pytest.fixture(params=["sliding", "kda-moe"])
def masked_subject(request, subject_named):
    """For tests of masks and caches: between them, these have every kind of mixer."""
    return subject_named(request.param)
