"""OLMo-core's ModelMergeCallback writes weights to `stepN-merged`, and no config."""

import shutil

import pytest

from olmo_hybrid.convert import average, convert, diff, inspect
from olmo_hybrid.hub import series
from olmo_hybrid.parity import parity
from tests.servers.files import FileServer
from tests.support import contents, editing, refused

pytestmark = pytest.mark.quick


def merged(step, name):
    shutil.copytree(step / "model_and_optim", step.parent / name / "model_and_optim")
    return step.parent / name


def says_so(result):
    return any("its run's was used" in note for note in result.notes)


@pytest.mark.parametrize("name", ["step300-merged", "step200-merged", "step400-ema"])
def test_config_comes_from_the_run(name, step, verified, out):
    assert says_so(convert(merged(step, name) / "model_and_optim", out))
    for file in ("config.json", "model.safetensors"):
        assert contents(out)[file] == contents(verified)[file]


def test_every_command_says_so(step, verified, export, tmp_path):
    folder = merged(step, "step300-merged")
    assert says_so(inspect(folder))
    assert says_so(parity(folder, export))
    assert says_so(average([step, folder], tmp_path / "soup"))
    assert says_so(diff(step, folder))
    with FileServer(step.parent) as server:
        assert says_so(inspect(f"{server.url}/step300-merged"))
    assert not says_so(inspect(folder, config=step / "config.json"))


@pytest.mark.parametrize("watch", [{}, {"watch": True, "idle_timeout": 0.1}])
def test_series_takes_it(watch, step, out):
    merged(step, "step300-merged")
    results = {result.name: result for result in series(step.parent, out, **watch).steps}
    assert says_so(results["step300-merged"]) and not says_so(results["step300"])


@pytest.mark.parametrize("name", ["step400", "step300-tmp", "step300-copy"])
def test_trainers_own_save_needs_its_config(name, step, out):
    folder = merged(step, name)
    if name == "step300-copy":
        (folder / ".metadata.json").write_text("{}")
    assert refused("convert", folder, out)["code"] == "missing_config"


def test_run_whose_model_changed_is_refused(step, out):
    later = shutil.copytree(step, step.parent / "step500")
    with editing(later / "config.json") as config:
        config["model"]["lm_head"]["layer_norm"]["eps"] = 1e-3
    error = refused("convert", merged(step, "step400-merged"), out)
    assert error["code"] == "ambiguous_config"
    assert "step300" in error["cause"] and "step500" in error["cause"]
