import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from olmo_core.distributed.checkpoint import save_model_and_optim_state
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.cli.main import app
from olmo_hybrid_ref import load_model

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TOKENIZER = FIXTURES / "hybrid-fla" / "tokenizer"
CLI = [sys.executable, "-m", "olmo_hybrid.cli"]
RECORDED = [
    path.parent
    for folder in filter(None, (FIXTURES, os.environ.get("OLMO_HYBRID_FIXTURES")))
    for path in sorted(Path(folder).glob("*/activations.safetensors"))
]


def fixture(name):
    return FIXTURES / name / "step300"


def save_current_schema(run):
    step = run / "step300"
    save_model_and_optim_state(
        step / "model_and_optim", load_model(fixture("hybrid-fla")), thread_count=2
    )
    shutil.copy(FIXTURES / "hybrid-rope" / "config.json", step)
    shutil.copytree(TOKENIZER, run / "tokenizer")
    return step


def cli(*words, status=0, columns=None):
    """Run the command in this process, and give what it printed."""
    result = CliRunner().invoke(
        app, list(map(str, words)), catch_exceptions=False, env={"COLUMNS": columns}
    )
    assert result.exit_code in (status if isinstance(status, tuple) else [status]), (
        words,
        result.output,
    )
    return result.output


def read_json(path):
    return json.loads(path.read_bytes())


@contextmanager
def editing(path):
    """Change a JSON or safetensors file."""
    if path.suffix == ".json":
        yield (document := read_json(path))
        path.write_text(json.dumps(document))
    else:
        yield (tensors := {name: tensor.clone() for name, tensor in load_file(path).items()})
        save_file(
            {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
            path,
            {"format": "pt"},
        )


@contextmanager
def editing_weights(step):
    """Change a native checkpoint's weights, and have OLMo-core save them again."""
    from olmo_core.distributed.checkpoint import save_state_dict

    state = {name: tensor.clone() for name, tensor in load_model(step).state_dict().items()}
    yield state
    save_state_dict(step / "model_and_optim", {"model": state}, save_overwrite=True, thread_count=1)


def weights(export):
    return {name: t for path in export.glob("*.safetensors") for name, t in load_file(path).items()}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype and torch.equal(tensor, theirs[name]), name


def token_ids(length=150, vocab=500):
    return torch.randint(vocab, (1, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def hf_logits(export, ids):
    """From stock transformers, loaded as a user would."""
    model, info = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
    )
    assert not any(info.values())
    return model(ids).logits


def logit_error(step, export, ids=None):
    ids = token_ids() if ids is None else ids
    return (hf_logits(export, ids) - load_model(step)(ids)).abs().max().item()


def refused(*words):
    """Run a command that must exit with status 2, and return its error as `--json` gives it."""
    result = CliRunner().invoke(app, [*map(str, words), "--json", "-"], catch_exceptions=False)
    assert result.exit_code == 2, (words, result.output)
    return json.loads(result.stdout)


@contextmanager
def raises_refusal(code):
    """Like `pytest.raises`, for a `Refusal` with this code."""
    with pytest.raises(Refusal) as raised:
        yield raised
    assert raised.value.code == code, raised.value
