"""The general model's layers, masks and caches, on tiny configs with random weights."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from olmo_hybrid.convert.custom_code.configuration_olmo_core import OlmoCoreConfig
from olmo_hybrid.convert.custom_code.modeling_olmo_core import OlmoCoreForCausalLM

IDS = torch.arange(1, 25)[None] * 7 % 60
LENGTHS = [11, 2, 11]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]

FULL = {
    "kind": "attention",
    "num_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "qk_norm": {"eps": 1e-6},
    "qk_norm_per_head": True,
    "qk_norm_per_head_weights": True,
    "scalable_softmax": True,
    "gate": "headwise",
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "partial_rotary_factor": 0.5}
NARROW = FULL | {"sliding_window": 3, "rope_parameters": {"rope_theta": 100.0}}
WIDE = FULL | {"sliding_window": 6, "rope_parameters": YARN, "gate": "elementwise"}
LINEAR = {
    "kind": "gated_delta_net",
    "num_key_heads": 2,
    "num_value_heads": 2,
    "key_head_dim": 8,
    "value_head_dim": 8,
}
MLP = {"kind": "mlp", "intermediate_size": 16}
MOE = {"kind": "moe", "intermediate_size": 8, "num_experts": 4, "top_k": 2}
MODELS = {
    "hybrid": [[LINEAR, MLP], [NARROW, MOE], [WIDE], [MLP], [FULL, LINEAR]],
    "only attention": [[NARROW, MLP], [FULL, MLP]],
    "no attention": [[LINEAR], [MLP]],
}


def make_config(layers, parallel=False, **keys):
    blocks = {}
    for index, modules in enumerate(layers):
        blocks[f"block_{index}"] = [
            {
                "name": module["kind"],
                "module": module,
                "pre_norm": {"name": module["kind"] + "_norm", "eps": 1e-6},
                "parallel": parallel,
            }
            for module in modules
        ]
    return OlmoCoreConfig(
        blocks=blocks,
        num_hidden_layers=len(layers),
        hidden_size=16,
        vocab_size=64,
        initializer_range=0.3,
        pad_token_id=63,
        **keys,
    )


def make_model(layers, **keys):
    torch.manual_seed(0)
    return OlmoCoreForCausalLM(make_config(layers, **keys)).eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def separately(model):
    return torch.cat([model(document).logits for document in IDS.split(LENGTHS, 1)], 1)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return make_model(MODELS[request.param]).requires_grad_(False)


def test_every_way_to_mark_packed_documents_keeps_them_apart(model):
    expected = separately(model)
    document_ids = (POSITIONS == 0).cumsum(1)
    for marks in (
        {"position_ids": POSITIONS},
        {"position_ids": POSITIONS, "attention_mask": torch.ones_like(IDS), "use_cache": False},
        {"seq_idx": document_ids},
        {"attention_mask": document_ids},
        {"cu_seq_lens_q": torch.tensor([0, 11, 13, 24])},
    ):
        assert_close(model(IDS, **marks).logits, expected)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("cuts", [[11, 2, 11], [5, 12, 1, 6]])
def test_packed_documents_stay_apart_across_cached_calls(model, static, cuts):
    cache = StaticCache(model.config, 30) if static else DynamicCache(config=model.config)
    logits = [
        model(ids, position_ids=positions, cache=cache).logits
        for ids, positions in zip(IDS.split(cuts, 1), POSITIONS.split(cuts, 1), strict=True)
    ]
    assert_close(torch.cat(logits, 1), separately(model))


def test_padding_anywhere_changes_nothing(model):
    is_real = torch.ones(3, 24, dtype=torch.bool)
    is_real[0, :5] = is_real[1, -5:] = is_real[2, 9:14] = False
    logits = model(IDS.expand(3, -1), attention_mask=is_real).logits
    for row, mask in zip(logits, is_real, strict=True):
        assert_close(row[mask], model(IDS[:, mask]).logits[0])


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generation_from_a_padded_batch_needs_no_cache(model, options):
    mask = torch.tensor([[0] * 4 + [1] * 4, [1] * 8])
    common = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
    prompts = IDS[0, :16].view(2, 8)
    beams = options.get("num_beams", 1)
    expected = model.generate(prompts, **common, num_beams=beams, use_cache=False)
    assert torch.equal(model.generate(prompts, **common, **options), expected)


def test_eager_attention_equals_sdpa():
    eager = make_model(MODELS["hybrid"], attn_implementation="eager")
    output = eager(IDS, position_ids=POSITIONS, output_attentions=True)
    assert_close(output.logits, separately(make_model(MODELS["hybrid"])))
    assert [int((weights > 0).sum(-1).max()) for weights in output.attentions] == [3, 6, 11]


def test_parallel_sublayers_read_the_same_input():
    layer = make_model([[MLP, MOE]], parallel=True).model.layers[0]
    inputs = torch.randn(1, 3, 16)
    expected = inputs + layer.mlp(layer.mlp_norm(inputs)) + layer.moe(layer.moe_norm(inputs))
    assert_close(layer(inputs), expected)


def test_bfloat16_does_not_round_the_frequencies():
    model = make_model([[WIDE]])
    rotary_emb = model.model.layers[0].attention.rotary_emb
    expected = rotary_emb(IDS * 1000)
    model.bfloat16()
    torch.testing.assert_close(rotary_emb(IDS * 1000), expected, atol=0, rtol=0)


def test_accumulated_losses_add_up_to_one_router_loss():
    model = make_model([[MOE]], router_aux_loss_coef=1.0, output_router_logits=True)
    half = model(IDS, labels=IDS, num_items_in_batch=2 * 23).loss
    assert_close(2 * half, model(IDS, labels=IDS).loss)


def test_inputs_that_would_give_wrong_results_raise():
    model = make_model(MODELS["hybrid"])
    with pytest.raises(ValueError, match="attention_mask must be"):
        model(IDS, attention_mask=torch.ones(1, 1, 24, 24))
    with pytest.raises(ValueError, match="attention_mask must be"):
        model(IDS, attention_mask=torch.ones_like(IDS), cache=model(IDS).cache)
    with pytest.raises(ValueError, match="cu_seq_lens_q must"):
        model(IDS, cu_seq_lens_q=torch.tensor([0, 11, 20]))
    mask = torch.tensor([[1] * 18 + [0] * 6 + [1]])
    cache = model(IDS, attention_mask=mask[:, :-1]).cache
    with pytest.raises(ValueError, match="cache has dropped tokens"):
        model(IDS[:, :1], attention_mask=mask, cache=cache)


@pytest.mark.parametrize(
    ("layers", "keys", "message"),
    [
        ([[{"kind": "rwkv"}]], {}, "module.kind must be one of"),
        ([[FULL | {"sinks": True}]], {}, "unknown settings: sinks"),
        ([[FULL | {"gate": "tanh"}]], {}, "gate must be one of"),
        ([[{"kind": "mlp"}]], {}, "intermediate_size is missing"),
        ([[MLP, MLP]], {}, "a name of its own"),
        ([[NARROW]], {"sliding_window": 2}, "sliding_window is 2, but must be 3"),
        ([[NARROW]], {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters is"),
    ],
)
def test_a_config_that_would_be_misread_raises(layers, keys, message):
    with pytest.raises(ValueError, match=message):
        make_config(layers, **keys)
