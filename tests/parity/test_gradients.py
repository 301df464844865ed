"""`parity --gradients`: quiet on correct models, and exact about planted faults."""

import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.parity import driver, parity
from olmo_hybrid.parity.compare import compare
from olmo_hybrid.parity.runners.backward import BackwardPass
from olmo_hybrid.parity.runners.transformers.layer import TransformersLayer
from tests import architectures as a
from tests.support import cli, editing_weights, raises_refusal, read_json, refused, weights

LENGTH = 40
LAYER = "model.layers.0."


def converted(config, folder):
    step = a.save(config, folder)
    convert(step, folder / "export")
    return step, folder / "export"


def hybrid(**fields):
    return a.model(a.block(a.delta_net(), a.PRE), a.block(a.attention(), a.POST), **fields)


def load(export):
    return AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)


def check(source, candidate, length=LENGTH):
    return parity(source, candidate, gradients=True, length=length)


def compared(report):
    return {name for stage in report.gradients for name in [*stage.weights, *stage.noise]}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return converted(hybrid(), tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    block = a.experts("dropless")
    block.feed_forward_moe.lb_loss_weight = 10.0
    block.feed_forward_moe.z_loss_weight = 10.0
    return converted(a.model(block, block, name="moe"), tmp_path_factory.mktemp("experts"))


class TripledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


class SiluWithSigmoidBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


def change_output(module, function):
    module.register_forward_hook(lambda _module, _inputs, output: function(output))


def test_every_weight_is_compared_and_reported(step, export, tmp_path):
    cli("parity", step, export, "--gradients", "--json", tmp_path / "report.json")
    report = read_json(tmp_path / "report.json")
    assert report["checks"]["gradients"] == "passed"
    names = {name for stage in report["gradients"] for name in stage["weights"]}
    assert names == set(weights(export))
    receipt = read_json(export / "parity_receipt.json")
    assert receipt["gradients"]["weights"] and 0 < receipt["gradients"]["relative"] < 1e-3


def test_idle_experts_are_compared_without_auxiliary_losses(experts):
    # Four tokens may leave some experts without a gradient.
    report = check(*experts, length=4)
    assert report.passed and compared(report) == set(weights(experts[1]))


def test_two_checkpoints_and_two_exports(experts):
    for model in experts:
        report = check(model, model)
        assert report.passed and compared(report) == set(weights(experts[1]))


def test_wrong_gradient_of_a_streamed_expert(experts, monkeypatch):
    name = LAYER + "mlp.experts.1.down_proj.weight"
    backward = TransformersLayer.backward

    def halve_one(layer, hidden, output_gradient, backward_pass, override):
        def sink(found, gradient, row):
            backward_pass.sink(found, gradient / 2 if found == name else gradient, row)

        return backward(layer, hidden, output_gradient, BackwardPass(sink), override)

    monkeypatch.setattr(TransformersLayer, "backward", halve_one)
    report = check(*experts)
    assert [finding.name for finding in report.findings] == [name]
    assert "0.5 times" in report.diagnoses[0].detail


def test_streamed_weights_are_not_kept():
    copies, gradients = [], []

    def read():
        weight = torch.full((4, 4), 2.0)
        copies.append(weakref.ref(weight.untyped_storage()))
        return weight

    def forward(x):
        output = x @ backward.streamed(read, gradients.append).T
        assert copies[0]() is None
        return output

    backward = BackwardPass(sink=None)
    with backward.streaming():
        gradient = backward.run(forward, torch.ones(3, 4), torch.ones(3, 4))
    assert gradient.eq(8).all() and gradients[0].eq(3).all()


FAULTS = {
    "detach": (
        lambda m: change_output(m.layers[0].linear_attn.b_proj, torch.detach),
        ("missing gradient", LAYER + "linear_attn.b_proj.weight"),
    ),
    "frozen": (
        lambda m: m.layers[0].linear_attn.dt_bias.requires_grad_(False),
        ("frozen parameter", LAYER + "linear_attn.dt_bias"),
    ),
    "scaling backward": (
        lambda m: change_output(m.layers[0].mlp.up_proj, TripledBackward.apply),
        ("scaled gradient", LAYER + "mlp.up_proj.weight"),
    ),
    "wrong backward": (
        lambda m: setattr(m.layers[0].mlp.act_fn, "forward", SiluWithSigmoidBackward.apply),
        ("wrong gradient", LAYER + "mlp.gate_proj.weight"),
    ),
    "hook on the final norm": (
        lambda m: m.norm.weight.register_hook(lambda gradient: 1.01 * gradient),
        ("scaled gradient", "model.norm.weight"),
    ),
    "detached embeddings": (
        lambda m: change_output(m.embed_tokens, torch.detach),
        ("missing gradient", "model.embed_tokens.weight"),
    ),
    "wrong padding_idx": (
        lambda m: setattr(m.embed_tokens, "padding_idx", 0),
        ("missing gradient", "embeddings"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults(fault, small):
    plant, expected = FAULTS[fault]
    model = load(small[1])
    plant(model.model)
    report = check(small[0], model)
    assert (report.checks["function"], report.checks["gradients"]) == ("passed", "failed")
    assert (report.diagnoses[0].cause, report.first_failure.name) == expected


def test_a_model_object_is_left_as_it_was(small):
    model = AutoModelForCausalLM.from_pretrained(small[1]).requires_grad_(False)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    ids = [model.config.pad_token_id, *range(LENGTH)]
    report = parity(small[0], model, gradients=True, input_ids=ids)
    assert report.passed and compared(report) == dict(model.named_parameters()).keys()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert model.lm_head.weight.grad.eq(1).all() and model.model.norm.weight.grad is None


def test_a_copy_is_not_a_tied_weight(tmp_path):
    step, export = converted(hybrid(tie_word_embeddings=True), tmp_path)
    model = load(export)
    assert check(step, model).passed
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    report = check(step, model)
    assert (report.checks["function"], report.checks["gradients"]) == ("passed", "failed")


def test_equal_norms_under_misleading_names(tmp_path):
    step = a.save(a.model(a.block(a.attention(), a.POST)), tmp_path)
    with editing_weights(step) as tensors:
        tensors["blocks.0.attention_norm.weight"][:] = 1
        tensors["blocks.0.feed_forward_norm.weight"][:] = 1
    convert(step, tmp_path / "export")
    model = load(tmp_path / "export")
    layer = model.model.layers[0]
    first, second = layer.post_attention_layernorm, layer.post_feedforward_layernorm
    first.forward, second.forward = second.forward, first.forward
    assert check(step, model).checks["gradients"] == "passed"


def test_a_gradient_that_is_zero_but_for_rounding(tmp_path):
    # With one expert and normalized weights, the router cannot change the output.
    block = a.experts("dropless", top_k=1, normalize_expert_weights=1.0)
    report = check(*converted(a.model(block, name="moe"), tmp_path))
    assert report.passed and LAYER + "mlp.gate.weight" in report.gradients[1].noise


def test_fast_decay_is_no_false_alarm(tmp_path):
    step = a.save(hybrid(), tmp_path)
    with editing_weights(step) as tensors:
        tensors["blocks.0.attention.A_log"][:] = 3.5
        tensors["blocks.0.attention.dt_bias"][:] = 0
        tensors["blocks.0.attention.w_a.weight"] *= 0.2
    convert(step, tmp_path / "export")
    report = check(step, tmp_path / "export", length=135)
    assert report.checks["gradients"] == "passed" and report.passed
    assert "blocks.0 gradients" in [output.name for output in report.settled]


def test_without_mappings_only_inputs_are_compared(small, monkeypatch):
    monkeypatch.setattr(
        driver, "compare", lambda *args, **kw: compare(*args, **kw | {"mappings": None})
    )
    report = check(*small)
    assert report.checks["gradients"] == "passed" and not compared(report)
    assert report.gradients[1].input < 1e-4 and any("inputs" in note for note in report.notes)


def test_refused_where_nothing_can_run_backwards(small, tmp_path):
    step, export = small
    for words in ([step, export, "--runtime", "mlx"], [export, "--trace", tmp_path / "trace"]):
        assert refused("parity", *words, "--gradients")["code"] == "conflicting_options"
    with torch.inference_mode(), raises_refusal("invalid_usage"):
        check(step, export)
