"""Helpers that many test files share."""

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


def _recorded_runs():
    """Return the fixtures that have recorded activations, with those in OLMO_HYBRID_FIXTURES."""
    folders = [FIXTURES]
    if extra_folder := os.environ.get("OLMO_HYBRID_FIXTURES"):
        folders.append(Path(extra_folder))
    runs = []
    for folder in folders:
        runs += [path.parent for path in sorted(folder.glob("*/activations.safetensors"))]
    return runs


RECORDED = _recorded_runs()


def fixture(name):
    """Return the step folder of one of the trained models in tests/fixtures."""
    return FIXTURES / name / "step300"


def save_current_schema(run):
    """Save the `hybrid-fla` fixture again as the installed OLMo-core does, and return the step."""
    step = run / "step300"
    save_model_and_optim_state(
        step / "model_and_optim", load_model(fixture("hybrid-fla")), thread_count=2
    )
    shutil.copy(FIXTURES / "hybrid-rope" / "config.json", step)
    shutil.copytree(TOKENIZER, run / "tokenizer")
    return step


def cli(*words, status=0, columns=None):
    """Run a command in this process, and return what it printed.

    `status` is the exit status that it must have, or a tuple of those that it may have.
    """
    arguments = [str(word) for word in words]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": columns})
    allowed = status if isinstance(status, tuple) else (status,)
    assert result.exit_code in allowed, (words, result.output)
    return result.output


def cli_json(*words, status=0):
    """Run a command with `--json -` in this process, and return the document."""
    arguments = [str(word) for word in words]
    result = CliRunner().invoke(app, [*arguments, "--json", "-"], catch_exceptions=False)
    assert result.exit_code == status, (words, result.output)
    document = json.loads(result.stdout)
    assert document["version"] == 1
    return document


def read_json(path):
    return json.loads(path.read_bytes())


@contextmanager
def editing(path):
    """Yield the content of a JSON or safetensors file, and save it afterwards."""
    if path.suffix == ".json":
        document = read_json(path)
        yield document
        path.write_text(json.dumps(document))
    else:
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        yield tensors
        # safetensors refuses views, and tensors that share memory.
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, path, {"format": "pt"})


@contextmanager
def editing_weights(step):
    """Yield a native checkpoint's weights, and save them afterwards with OLMo-core."""
    from olmo_core.distributed.checkpoint import save_state_dict

    state = {name: tensor.clone() for name, tensor in load_model(step).state_dict().items()}
    yield state
    save_state_dict(step / "model_and_optim", {"model": state}, save_overwrite=True, thread_count=1)


def weights(export):
    """Return all the tensors of an export, by name."""
    tensors = {}
    for path in export.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def contents(folder):
    """Return the bytes of every file under a folder, by relative path."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype and torch.equal(tensor, theirs[name]), name


def token_ids(length=150, vocab=500):
    """Return one row of random token ids, the same on every call."""
    return torch.randint(vocab, (1, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def hf_logits(export, ids):
    """Load an export in transformers as a user would, and return its logits."""
    model, info = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
    )
    assert not any(info.values())
    return model(ids).logits


def logit_error(step, export, ids=None):
    """Return the largest difference between the logits of a checkpoint and of its export."""
    ids = token_ids() if ids is None else ids
    return (hf_logits(export, ids) - load_model(step)(ids)).abs().max().item()


def refused(*words):
    """Run a command that must exit with status 2, and return its error as `--json` gives it."""
    return cli_json(*words, status=2)


@contextmanager
def raises_refusal(code):
    """Like `pytest.raises`, for a `Refusal` with this code."""
    with pytest.raises(Refusal) as raised:
        yield raised
    assert raised.value.code == code, raised.value
