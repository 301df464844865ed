"""`parity --runtime`. The real runtimes are tried where a variable names their Python."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from olmo_hybrid.convert import convert, inspect
from olmo_hybrid.hub import push
from olmo_hybrid.parity import parity
from tests import architectures as a
from tests.support import CLI, FIXTURES, cli, fixture, hf_logits, read_json, refused

MLX, VLLM = (os.environ.get(f"OLMO_HYBRID_{name}_PYTHON") for name in ("MLX", "VLLM"))
needs_mlx = pytest.mark.skipif(not MLX, reason="OLMO_HYBRID_MLX_PYTHON is not set")
needs_vllm = pytest.mark.skipif(not VLLM, reason="OLMO_HYBRID_VLLM_PYTHON is not set")
RECEIPT = "parity_receipt.json"


def two(block, **fields):
    return a.model(block, block, **fields)


def qwen3(**fields):
    return a.attention(n_heads=2, use_head_qk_norm=True, **fields)


def sparse(mixer, name="moe"):
    return two(a.experts("dropless", mixer=mixer, name=name), name="moe")


# vLLM's CPU build takes no head under 32.
WIDE_HEADS = {
    "llama": two(a.block(a.attention(n_heads=2, qk_norm=None), a.PRE)),
    "olmo2": two(a.block(a.attention(n_heads=2), a.POST)),
    "olmo3": a.model(
        a.block(a.attention(n_heads=2, sliding_window=a.window(32)), a.POST),
        a.block(a.attention(n_heads=2, rope=a.RoPEConfig(scaling=a.YARN)), a.POST),
    ),
    "flex_olmo": sparse(a.attention(n_heads=2), "moe_reordered_norm"),
    "olmoe": sparse(a.attention(n_heads=2)),
    "qwen3": two(a.block(qwen3(), a.PRE)),
    "qwen3/window": two(a.block(qwen3(sliding_window=a.window(-1, 24)), a.PRE)),
    "qwen3_moe": sparse(qwen3()),
    "gemma3_text": a.gemma3(d_model=64, head_dim=32),
}
GAINED = a.RoPEConfig(scaling=a.ropes.PIRoPEScalingConfig(attention_rescale_factor=1.2))
FOR_MLX = {
    **{f"{name}/plain": config for name, config in a.PLAIN.items()},
    **{name: WIDE_HEADS[name] for name in ("qwen3", "qwen3_moe", "gemma3_text")},
    "qwen3/bias": two(a.block(qwen3(bias=True), a.PRE)),
    "qwen3_moe/yarn": sparse(qwen3(rope=a.RoPEConfig(scaling=a.YARN))),
    "olmo2/longrope": two(a.block(a.attention(rope=GAINED), a.POST)),
    "olmo3/all-sliding": two(a.block(a.attention(sliding_window=a.window(32)), a.POST)),
}


def passes_unless_a_limit_is_known(config, runtime, name, python, tmp_path):
    step, out = a.save(config, tmp_path / "run"), tmp_path / "out"
    warned = any(name in note for note in convert(step, out, custom_code=True).notes)
    cannot_load = any(
        status.runtime == name and status.result == "cannot load"
        for status in inspect(step).runtimes
    )
    report = parity(step, out, runtime=runtime, runtime_python=python)
    assert report.runtime["name"] == name
    # `convert` warns exactly if the runtime loads the model and is wrong.
    assert report.passed == (not warned and not cannot_load), report.verdict
    assert any(finding.check == "load" for finding in report.findings) == cannot_load
    causes = {found.cause for found in report.diagnoses}
    assert causes == (set() if report.passed else {"known limit"})


@needs_mlx
@pytest.mark.parametrize("name", FOR_MLX)
def test_mlx_is_right_unless_a_limit_is_known(name, tmp_path):
    passes_unless_a_limit_is_known(FOR_MLX[name], "mlx", "mlx-lm", MLX, tmp_path)


@needs_vllm
@pytest.mark.parametrize("name", WIDE_HEADS)
def test_vllm_is_right_unless_a_limit_is_known(name, tmp_path):
    passes_unless_a_limit_is_known(WIDE_HEADS[name], "vllm", "vLLM", VLLM, tmp_path)


@needs_mlx
def test_mlx_fails_scaled_rope_at_the_first_attention_layer(tmp_path, out, hub):
    step = a.save(a.hybrid(attn=a.attention(rope=a.RoPEConfig(scaling=a.YARN))), tmp_path / "run")
    convert(step, out)
    said = cli("parity", step, out, "--runtime", "mlx", "--runtime-python", MLX, status=1)
    assert "ignores RoPE scaling" in said and "blocks.1.attention" in said
    receipt = read_json(out / RECEIPT)
    assert receipt["passed"] and receipt["runtimes"]["mlx-lm"]["first_failure"]["layer"] == 1
    assert parity(step, out).passed and "runtimes" in read_json(out / RECEIPT)
    push(out, "lab/model")
    assert b"wrong from layer 1" in hub.files("lab/model")["README.md"]


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    """Puts a module called vllm in the path of the runtime's process."""

    def write(code):
        (tmp_path / "path").mkdir()
        (tmp_path / "path" / "vllm.py").write_text(f"__version__ = '9.9'\n{code}")
        paths = [str(tmp_path / "path"), os.environ.get("PYTHONPATH")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))

    return write


ONLY_BFLOAT16 = """
from types import SimpleNamespace as Result
import torch, transformers
SamplingParams = Result

class LLM:
    def __init__(self, model, dtype, **_):
        if dtype == "float32":
            raise ValueError("This kernel does not support float32")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    @torch.no_grad()
    def generate(self, prompts, sampling, **_):
        prompt = prompts[0]["prompt_token_ids"]
        ids = [*prompt, *range(sampling.max_tokens)]
        scores = (SCALE * self.model(torch.tensor([ids])).logits[0].float()).log_softmax(-1)
        rows = [
            {n: Result(logprob=row[n].item()) for n in [token, *row.topk(20)[1].tolist()]}
            for token, row in zip(ids[1:], scores)
        ]
        answer = Result(token_ids=ids[len(prompt) :], logprobs=rows[len(prompt) - 1 :])
        return [Result(prompt_logprobs=[None, *rows[: len(prompt) - 1]], outputs=[answer])]
"""


@pytest.mark.parametrize("scale", [1, 0.9])
def test_16_bit_kernels_are_judged_by_the_originals_own_error(scale, hybrid, export, fake_vllm):
    fake_vllm(f"SCALE = {scale}\n{ONLY_BFLOAT16}")
    report = parity(hybrid, export, runtime="vllm", prompt=8 * "The model reads this text. ")
    assert (abs(report.loss["export"] - report.loss["source"]) < 0.03) == (scale == 1)
    assert report.passed == (scale == 1) and report.points[0].max_abs > 1e-3
    assert report.runtime["dtype"] == "bfloat16" and "original itself is off" in report.notes[0]


def test_runtime_that_cannot_load_fails_in_its_own_words(hybrid, export, fake_vllm):
    fake_vllm("__version__ = '0.32.0'\ndef LLM(**_):\n    raise KeyError('no shard id')")
    said = " ".join(cli("parity", hybrid, export, "--runtime", "vllm", status=1).split())
    assert "vLLM 0.32.0 cannot load it: KeyError: 'no shard id'" in said
    assert "a bug in its weight loader" in said and "vLLM 0.35 or later" in said
    assert read_json(export / RECEIPT)["passed"]
    cli("push", export, "lab/model", "--dry-run")


@pytest.mark.parametrize(
    "failure",
    [
        "raise ValueError('Free memory on device cuda:0 (2.6/79.2 GiB) on startup is less than "
        "desired GPU memory utilization (0.05, 3.96 GiB).')",
        "print('ImportError: no flashinfer', file=sys.stderr); "
        "print('OSError: CUDA-capable device(s) is/are busy or unavailable', file=sys.stderr); "
        "raise RuntimeError('Engine core initialization failed. See root cause above.')",
    ],
)
def test_busy_gpu_is_no_verdict(failure, hybrid, export, fake_vllm):
    fake_vllm(f"import sys\ndef LLM(**_):\n    {failure}")
    before = (export / RECEIPT).read_bytes()
    assert refused("parity", hybrid, export, "--runtime", "vllm")["code"] == "device_unavailable"
    assert (export / RECEIPT).read_bytes() == before


def starting_a_worker(pids):
    return f"""
import os, subprocess, time
worker = subprocess.Popen(["sleep", "600"], start_new_session=OWN_SESSION)
open({str(pids)!r}, "w").write(f"{{os.getpid()}} {{worker.pid}}")
time.sleep(1)
"""


def assert_ended(pids):
    _, alive = psutil.wait_procs(
        [psutil.Process(p) for p in map(int, pids.read_text().split()) if psutil.pid_exists(p)], 3
    )
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("import absent", "missing_dependency", "vLLM"),
        ("os.kill(os.getpid(), 9)", "runtime_crashed", "Killed"),
        ("time.sleep(600)", "runtime_stopped", "hung"),
        ("while True: pass", "runtime_stopped", "--runtime-timeout"),
    ],
)
def test_no_verdict_and_no_process_left(
    script, code, words, hybrid, export, fake_vllm, tmp_path, monkeypatch
):
    if words == "hung":
        monkeypatch.setattr("olmo_hybrid.parity.runtimes.process.IDLE_SECONDS", 4)
    fake_vllm(f"OWN_SESSION = True{starting_a_worker(tmp_path / 'pids')}{script}")
    before = (export / RECEIPT).read_bytes()
    limit = 4 if words == "--runtime-timeout" else 600
    error = refused("parity", hybrid, export, "--runtime", "vllm", "--runtime-timeout", limit)
    assert error["code"] == code and words in error["error"]
    assert (export / RECEIPT).read_bytes() == before
    assert_ended(tmp_path / "pids")


def test_runtime_ends_with_a_killed_parity(hybrid, export, fake_vllm, tmp_path):
    fake_vllm(f"OWN_SESSION = False{starting_a_worker(pids := tmp_path / 'pids')}time.sleep(600)")
    command = [*CLI, "parity", hybrid, export, "--runtime", "vllm"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while process.poll() is None and not (pids.exists() and pids.read_text()):
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    assert_ended(pids)


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        (("--runtime", "tgi"), "invalid_option", "mlx or vllm"),
        (("--runtime-python", sys.executable), "missing_option", "needs --runtime"),
        (("--runtime", "mlx", "--runtime-python", FIXTURES), "invalid_runtime_python", "fixtures"),
    ],
)
def test_bad_runtime_options(words, code, named, export):
    error = refused("parity", fixture("hybrid-fla"), export, *words)
    assert error["code"] == code and named in error["error"]


@pytest.mark.parametrize("wrong", [None, "blocks.1", "decoded"])
def test_what_mlx_wrote_is_compared_layer_by_layer(wrong, hybrid, export, monkeypatch):
    def run_script(options, folder, request):
        """Write the script's output file, from the original's activations."""
        outputs = load_file(folder / "original.safetensors")
        outputs["logits"] = hf_logits(export, torch.tensor([request["input_ids"]]))
        decoded = outputs["logits"][0, -request["decoded"] - 1 :]
        if wrong == "decoded":
            decoded = decoded + 1
        elif wrong:
            outputs[wrong] = outputs[wrong] * 1.01
        outputs |= {f"isolated/{name}": value for name, value in outputs.items()}
        outputs["decoded"] = decoded
        save_file({n: value.clone() for n, value in outputs.items()}, folder / "trace.safetensors")
        return "9.9"

    monkeypatch.setattr("olmo_hybrid.parity.runners.runtime.run_script", run_script)
    report = parity(hybrid, export, runtime="mlx")
    assert report.runtime == {"name": "mlx-lm", "version": "9.9", "dtype": "float32"}
    expected = {None: [], "blocks.1": [("function", 1)], "decoded": [("generation", None)]}
    assert [(finding.check, finding.layer) for finding in report.findings] == expected[wrong]
    assert read_json(export / RECEIPT)["runtimes"]["mlx-lm"]["passed"] == (wrong is None)
