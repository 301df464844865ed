"""`--device cuda`, on an emulated GPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity, record
from tests import architectures as a
from tests.emulated_gpu import NAME, emulated_gpu, is_on_gpu
from tests.support import editing

SHORT = {"length": 8}
ALL_CHECKS = {"generation": True, "gradients": True, "packed": True}
PORT = """
import torch
from transformers import OlmoeForCausalLM

class Port(OlmoeForCausalLM):
    def forward(self, input_ids=None, **kwargs):
        assert input_ids.is_cuda
        output = super().forward(input_ids, **kwargs)
        output.logits = output.logits * {scale}
        return output
"""


def converted(config, folder):
    step = a.save(config, folder / "run")
    convert(step, folder / "export", max_sequence_length=16)
    return step, folder / "export"


def test_emulation_keeps_the_devices_apart():
    with emulated_gpu():
        on_gpu = torch.ones(2, device="cuda")
        assert (on_gpu * torch.tensor(2.0)).is_cuda and on_gpu.cpu().numpy().sum() == 2
        with pytest.raises(RuntimeError):
            on_gpu + torch.ones(2)
        with pytest.raises(RuntimeError):
            torch.ones(2)[on_gpu.long()]
        with pytest.raises(TypeError):
            on_gpu.numpy()


@pytest.mark.parametrize(
    "config",
    [a.model(a.block(a.delta_net(), a.PRE), a.block(a.attention(), a.POST)), a.olmo35(4, 2)],
    ids=["hybrid", "experts"],
)
def test_export_passes_every_check(config, tmp_path):
    step, export = converted(config, tmp_path)
    with emulated_gpu():
        report = parity(step, export, device="cuda", rounding=True, **ALL_CHECKS, **SHORT)
    # transformers' own hybrid mixes packed documents.
    assert report.export_passed and NAME in report.device, report.verdict
    assert report.checks["generation"] == report.checks["gradients"] == "passed"


def test_trace_and_diagnosis(tmp_path):
    step, export = converted(a.PLAIN["olmoe"], tmp_path)
    trace = tmp_path / "trace.safetensors"
    with emulated_gpu():
        record(step, trace, device="cuda", dtypes=["bfloat16"], **SHORT)
        assert parity(None, export, trace=trace, device="cuda").passed
    with editing(export / "model.safetensors") as tensors:
        name = "model.layers.1.self_attn.o_proj.weight"
        tensors[name] = tensors[name].T
    with emulated_gpu():
        report = parity(step, export, device="cuda", **SHORT)
    assert report.failing_layers == [1] and report.diagnoses[0].restores_agreement


def test_port_runs_on_the_gpu(tmp_path):
    step, port = converted(a.PLAIN["olmoe"], tmp_path)
    with editing(port / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_port.Port"}
    options = {"trust_remote_code": True, "device": "cuda"} | SHORT

    (port / "modeling_port.py").write_text(PORT.format(scale=1))
    with emulated_gpu():
        report = parity(step, port, **ALL_CHECKS, **options)
    assert report.passed and {use.status for use in report.uses} == {"passed"}, report.verdict

    (port / "modeling_port.py").write_text(PORT.format(scale=1.01))
    with emulated_gpu():
        assert parity(step, port, **options).first_failure.name == "logits"


@pytest.mark.parametrize(("place", "device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_model_object_stays_where_it_is(place, device, tmp_path):
    step, export = converted(a.PLAIN["olmoe"], tmp_path)
    model = AutoModelForCausalLM.from_pretrained(export)
    with emulated_gpu():
        model.to(place)
        report = parity(step, model, device=device, **ALL_CHECKS, **SHORT)
        assert report.passed and {use.status for use in report.uses} == {"passed"}, report.verdict
        model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: output + 0.01)
        assert parity(step, model, device=device, **SHORT).failing_layers == [1]
    for weight in model.parameters():
        assert weight.dtype == torch.bfloat16 and is_on_gpu(weight) == (place == "cuda")
