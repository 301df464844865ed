"""The bundled mixture of experts: routing, gradients, auxiliary losses, loading and saving."""

import pytest
import torch
from olmo_core.nn.moe.v2.router import MoERouterConfigV2, MoERouterV2
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from olmo_hybrid.convert import convert
from olmo_hybrid.convert.custom_code.configuration_olmo3moe import Olmo3MoeConfig
from olmo_hybrid.convert.custom_code.modeling_olmo_core_mlp import (
    OlmoCoreExperts,
    OlmoCoreRouter,
    moe_settings,
    router_losses,
)
from tests import architectures as a
from tests.models.support import DOCUMENTS, IDS, Subject, assert_close, padded
from tests.support import assert_same_tensors, weights

LOSS_WEIGHTS = {"lb_loss_weight": 0.3, "z_loss_weight": 0.02}


def one_layer_config(**fields):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "moe_intermediate_size": 8}
    routing = {"n_routed_experts": 12, "num_experts_per_tok": 3, "dense_layers_indices": []}
    return Olmo3MoeConfig(num_hidden_layers=1, **sizes, **routing, **fields)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """A dense layer, and two with latent and shared experts and both auxiliary losses."""
    folder = tmp_path_factory.mktemp("moe")
    latent = a.LatentMoEConfig(latent_dim=32)
    sparse = a.shared(64) | a.routed(12, 32, latent, top_k=3, **LOSS_WEIGHTS)
    blocks = [a.fused_block(a.attention(), mlp) for mlp in (a.shared(96), sparse, sparse)]
    step = a.save(a.fused_model(*blocks), folder)
    convert(step, folder / "export", dtype="float32", custom_code=True)
    return Subject(step, folder / "export")


@pytest.mark.parametrize("gating_function", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("norm", "restore_scale", "original_top_k"),
    [(None, False, None), (1.0, True, None), (2.0, False, 5)],
)
def test_the_router_and_its_losses_equal_olmo_cores(
    gating_function, norm, restore_scale, original_top_k
):
    torch.manual_seed(0)
    routing = {
        "gating_function": gating_function,
        "normalize_expert_weights": norm,
        "restore_weight_scale": restore_scale,
    }
    original = MoERouterConfigV2(
        d_model=16,
        num_experts=12,
        top_k=3,
        original_top_k=original_top_k,
        **routing,
        **LOSS_WEIGHTS,
    ).build()
    config = one_layer_config(original_num_experts_per_tok=original_top_k, **routing)
    router = OlmoCoreRouter(config, *moe_settings(config))
    router.gate.weight.data = original.weight.data.normal_().view(12, 16)
    hidden_states = torch.randn(2, 9, 16)

    expected_weights, expected_indices, _, loss_inputs = original(hidden_states, False)
    expected_loss = original.compute_aux_loss(*loss_inputs)
    expected_loss.backward()
    logits, expert_weights, indices = router(hidden_states.flatten(0, 1))
    load_balancing_loss, z_loss = router_losses(config, (logits,), None)
    loss = 0.3 * load_balancing_loss + 0.02 * z_loss
    loss.backward()

    assert torch.equal(indices, expected_indices.flatten(0, 1))
    torch.testing.assert_close(expert_weights, expected_weights.flatten(0, 1))
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(router.gate.weight.grad.flatten(), original.weight.grad)


def test_the_router_computes_in_float32():
    config = one_layer_config()
    router = OlmoCoreRouter(config, *moe_settings(config)).bfloat16()
    router.gate.weight.data.normal_()
    hidden_states = torch.randn(5, 16).bfloat16()
    with torch.autocast("cpu"):
        logits, _, _ = router(hidden_states)
    torch.testing.assert_close(logits, hidden_states.float() @ router.gate.weight.float().T)


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize(("is_frozen", "autocast"), [(False, False), (True, False), (False, True)])
def test_eager_experts_equal_transformers_own(implementation, is_frozen, autocast):
    torch.manual_seed(0)
    # Most experts get several tokens, and the last three get none.
    indices = torch.rand(20, 9).topk(3).indices
    inputs = [torch.randn(20, 16, requires_grad=True), torch.rand(20, 3, requires_grad=True)]
    grad_output = torch.randn(20, 16)
    config = one_layer_config()
    experts = OlmoCoreExperts(config, *moe_settings(config)).requires_grad_(not is_frozen)
    experts.init_parameters(0.3)
    trained = inputs + [parameter for parameter in experts.parameters() if parameter.requires_grad]

    results = []
    for name in ("eager", implementation):
        config._experts_implementation = name
        with torch.autocast("cpu", enabled=autocast and name == "eager"):
            output = experts(inputs[0], indices, inputs[1])
        results.append([output, *torch.autograd.grad(output, trained, grad_output)])
    torch.testing.assert_close(*results)


def test_the_loss_includes_what_olmo_core_adds(moe):
    original = Subject(moe.step, moe.export).original
    router_calls = []
    for module in original.modules():
        if isinstance(module, MoERouterV2):
            module.register_forward_hook(
                lambda router, _, output: router_calls.append((router, output[3]))
            )
    original(IDS)
    expected = sum(router.train().compute_aux_loss(*inputs) for router, inputs in router_calls)

    model = moe.load()
    output = model(IDS, labels=IDS, output_router_logits=True)
    assert_close(output.router_logits, [inputs[1][0] for _, inputs in router_calls])
    assert_close(output.aux_loss, sum(router.load_balancing_loss for router, _ in router_calls))
    assert_close(output.loss, model(IDS, labels=IDS).loss + expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_left_out_of_the_losses(moe, side):
    model = moe.load(output_router_logits=True)
    positions = torch.cat([torch.arange(len(document)) for document in DOCUMENTS])
    packed = model(IDS, position_ids=positions[None])
    assert_close(model(**padded(DOCUMENTS, side)).aux_loss, packed.aux_loss)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_losses_gradients(moe, use_reentrant):
    plain = moe.load(output_router_logits=True).train()
    checkpointed = moe.load(output_router_logits=True).train()
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    for model in (plain, checkpointed):
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(gradients(checkpointed), gradients(plain))


def test_accumulated_batches_count_by_their_labels(moe):
    model = moe.load(output_router_logits=True)
    batches = IDS.split([61, 30], dim=1)
    first, second = (model(ids, labels=ids).loss for ids in batches)
    accumulated = sum(model(ids, labels=ids, num_items_in_batch=89).loss for ids in batches)
    assert_close(accumulated, (60 * first + 29 * second) / 89)


@pytest.mark.parametrize(
    "auto_class", [AutoModelForCausalLM, AutoModel, AutoModelForSequenceClassification]
)
def test_experts_are_saved_as_they_were_stored(moe, auto_class, tmp_path):
    def experts_in(folder):
        tensors = weights(folder).items()
        return {name.removeprefix("model."): value for name, value in tensors if "experts" in name}

    model = moe.load(auto_class)
    model.save_pretrained(tmp_path)
    assert len(experts_in(moe.export)) == 2 * 12 * 3
    assert_same_tensors(experts_in(tmp_path), experts_in(moe.export))
    again = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(again(IDS).last_hidden_state, model.base_model(IDS).last_hidden_state)


def test_olmo_cores_own_class_still_loads_after_ours(moe):
    from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeModel

    moe.load()
    _, info = Olmo3MoeModel.from_pretrained(moe.export, output_loading_info=True)
    assert not info["missing_keys"]
