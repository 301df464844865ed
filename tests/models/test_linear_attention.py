"""The bundled linear-attention layers, compared with a token-by-token recurrence in float64."""

import copy
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedConfig, StaticCache

from olmo_hybrid.convert.custom_code import modeling_olmo_core_linear_attention as layers
from olmo_hybrid.convert.custom_code.configuration_olmo_core import (
    GatedDeltaNetSettings,
    KimiDeltaAttentionSettings,
)
from olmo_hybrid.convert.custom_code.modeling_olmo_core_documents import Documents

HIDDEN_SIZE = 12
CONFIG = PreTrainedConfig(
    hidden_size=HIDDEN_SIZE, num_hidden_layers=1, layer_types=["linear_attention"]
)
KINDS = {
    "gdn": (layers.OlmoCoreGatedDeltaNet, GatedDeltaNetSettings),
    "kda": (layers.OlmoCoreKimiDeltaAttention, KimiDeltaAttentionSettings),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, seed=0, **changes):
    torch.manual_seed(seed)
    mixer_class, settings_class = KINDS[kind]
    sizes = {"num_key_heads": 2, "num_value_heads": 2, "key_head_dim": 8, "value_head_dim": 6}
    mixer = mixer_class(CONFIG, settings_class(**sizes | changes), 0)
    mixer.init_parameters(0.02)
    with torch.no_grad():
        mixer.o_norm.weight.uniform_(0.5, 1.5)
        # The first head remembers for several chunks.
        mixer.A_log[0] = -2
    return mixer


def run(mixer, inputs, starts=None, padding_mask=None, cache=None):
    positions = torch.arange(inputs.shape[1]).expand(inputs.shape[:2])
    documents = Documents(position_ids=positions, padding_mask=padding_mask, starts=starts)
    return mixer(inputs, documents, cache)


def recurrence(query, key, value, log_decay, beta, state):
    """The definition of the delta rule, for one sequence of (length, heads, dim)."""
    query = query / (query.square().sum(-1, keepdim=True) + 1e-6).sqrt() / query.shape[-1] ** 0.5
    key = key / (key.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        state = state * g.exp()[:, :, None]
        error = v - (k[:, :, None] * state).sum(1)
        state = state + k[:, :, None] * (b * error)[:, None]
        outputs.append((q[:, :, None] * state).sum(1))
    return torch.stack(outputs), state


def one_document(mixer, inputs):
    """The output of a float64 mixer for one document of (length, hidden_size)."""

    def by_head(tensor, heads):
        return tensor.unflatten(-1, (heads, -1)).repeat_interleave(value_heads // heads, dim=1)

    def convolve(projection, conv, heads):
        padded = F.pad(projection(inputs).T, (conv.kernel_size[0] - 1, 0))
        return by_head(F.silu(F.conv1d(padded, conv.weight, groups=len(padded))).T, heads)

    key_heads, value_heads = mixer.num_key_heads, mixer.num_value_heads
    query = convolve(mixer.q_proj, mixer.q_conv1d, key_heads)
    key = convolve(mixer.k_proj, mixer.k_conv1d, key_heads)
    value = convolve(mixer.v_proj, mixer.v_conv1d, value_heads)
    if isinstance(mixer, layers.OlmoCoreGatedDeltaNet):
        heads, decay, beta = value_heads, mixer.a_proj(inputs), mixer.b_proj(inputs)
        gate = F.silu(mixer.g_proj(inputs))
    else:
        heads, beta = key_heads, mixer.beta_proj(inputs)
        decay = mixer.f_proj_2(mixer.f_proj_1(inputs))
        gate = mixer.g_proj_2(mixer.g_proj_1(inputs)).sigmoid()
    log_decay = -by_head(mixer.A_log.exp()[None], heads) * by_head(
        F.softplus(decay + mixer.dt_bias), heads
    )
    beta = by_head(beta.sigmoid(), heads) * (2 if mixer.allow_neg_eigval else 1)
    state = inputs.new_zeros(value_heads, mixer.key_head_dim, mixer.value_head_dim)
    output, _ = recurrence(query, key, value, log_decay, beta, state)
    output = output / (output.square().mean(-1, keepdim=True) + 1e-5).sqrt() * mixer.o_norm.weight
    return mixer.o_proj(output.flatten(1) * gate)


def each_document_alone(mixer, inputs, starts, padding_mask):
    """The outputs of all real tokens, in order."""
    outputs = []
    for row, row_starts, real in zip(inputs, starts, padding_mask, strict=True):
        for document in row[real].tensor_split(row_starts[real].nonzero().flatten().tolist()):
            if len(document):
                outputs.append(one_document(mixer, document))
    return torch.cat(outputs)


def assert_near(actual, expected, limit=2e-5):
    assert (actual - expected).abs().max() <= limit * expected.abs().max()


def check_random_case(kind, seed):
    """Draw settings, documents, padding and cuts between calls. Compare outputs and gradients."""
    draw = random.Random(seed)
    mixer = build(
        kind,
        seed,
        num_value_heads=draw.choice([2, 4]),
        conv_size=draw.choice([1, 2, 4, 4, 5]),
        allow_neg_eigval=draw.random() < 0.5,
    )
    length = draw.randint(8, 50)
    inputs = torch.randn(3, length, HIDDEN_SIZE, requires_grad=True)
    padding_mask = torch.ones(3, length, dtype=torch.bool)
    if seed % 2:
        padding_mask[0, : draw.randrange(length)] = False
        padding_mask[1, draw.randrange(length) :] = False
        padding_mask[2] = torch.rand(length) < 0.7
    starts = (torch.rand(3, length) < [0.1, 0.3, 0][seed % 3]) & padding_mask
    cuts = draw.sample(range(1, length - 1), 2)
    cuts = sorted({0, *cuts, cuts[0] + 1, length})
    cache = draw.choice([DynamicCache(config=CONFIG), StaticCache(CONFIG, max_cache_len=length)])

    def run_part(start, end, cache):
        part_starts, real = starts[:, start:end], padding_mask[:, start:end]
        part_starts = part_starts if part_starts.any() else None
        part = inputs[:, start:end].masked_fill(~real[..., None], torch.nan)
        return run(mixer, part, part_starts, None if real.all() else real, cache)

    exact = copy.deepcopy(mixer).double()
    expected = each_document_alone(exact, inputs.double(), starts, padding_mask)
    direction = torch.randn(expected.shape)
    expected_gradients = torch.autograd.grad(expected, [inputs, *exact.parameters()], direction)
    whole = run_part(0, length, None)
    parts = [run_part(cuts[n], cuts[n + 1], cache) for n in range(len(cuts) - 1)]
    for output in (whole[padding_mask], torch.cat(parts, dim=1)[padding_mask]):
        assert_near(output, expected)
        gradients = torch.autograd.grad(output, [inputs, *mixer.parameters()], direction)
        for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
            assert_near(gradient, expected_gradient, 2e-4)


@each_kind
@pytest.mark.parametrize("seed", range(6))
def test_packing_padding_and_splitting_change_nothing(kind, seed):
    check_random_case(kind, seed)


@pytest.mark.parametrize("decay_channels", [1, 8])
@pytest.mark.parametrize("fastest", [30, 900, 1e30])
def test_the_chunked_rule_is_accurate_however_fast_heads_forget(decay_channels, fastest):
    torch.manual_seed(0)
    length = layers.SEGMENT_SIZE + 37
    query, key, value = torch.randn(3, length, 2, 8)
    # Slow tokens after fast ones are what a difference of running sums gets wrong.
    rates = torch.where(torch.rand(length, 2, decay_channels) < 0.1, fastest, 0.05)
    inputs = [query, key, value, -rates * torch.rand_like(rates), 2 * torch.rand(length, 2, 1)]
    inputs = [tensor.clone().requires_grad_() for tensor in (*inputs, torch.randn(2, 8, 8))]

    expected = recurrence(*(tensor.double() for tensor in inputs))
    output, state = layers.torch_delta_rule(*(tensor[None] for tensor in inputs), None)
    actual = (output[0], state[0])
    directions = [torch.randn_like(tensor) for tensor in actual]
    actual += torch.autograd.grad(actual, inputs, directions)
    expected += torch.autograd.grad(expected, inputs, directions)
    for result, expected_result in zip(actual, expected, strict=True):
        assert_near(result, expected_result, 3e-6)


@each_kind
@pytest.mark.parametrize("boundary", [1, 31, 32, layers.SEGMENT_SIZE])
def test_nothing_at_all_crosses_a_document_boundary(kind, boundary):
    mixer = build(kind)
    inputs = torch.randn(1, boundary + 40, HIDDEN_SIZE, requires_grad=True)
    starts = torch.arange(boundary + 40)[None] == boundary
    output = run(mixer, inputs, starts)[:, boundary:]
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    assert not gradient[:, :boundary].any()
    assert gradient[:, boundary:].all()

    changed = inputs.detach().clone()
    changed[:, :boundary] *= 1e6
    assert torch.equal(run(mixer, changed, starts)[:, boundary:], output)


@each_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_the_state_is_computed_in_float32_in_a_16_bit_model(kind, autocast):
    mixer = build(kind).to(torch.float32 if autocast else torch.bfloat16)
    inputs = torch.randn(2, 50, HIDDEN_SIZE, dtype=mixer.A_log.dtype)
    # The float32 copy is given the same rounded projections, so its state must be the same.
    exact = copy.deepcopy(mixer).float()
    projections = {}
    for name, module in mixer.named_children():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out, n=name: projections.update({n: out}))
            getattr(exact, name).forward = lambda _, n=name: projections[n].float()

    cache, exact_cache = DynamicCache(config=CONFIG), DynamicCache(config=CONFIG)
    for part in inputs.split([49, 1], dim=1):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = run(mixer, part, cache=cache)
        run(exact, part.float(), cache=exact_cache)
        assert output.dtype == torch.bfloat16
        assert_near(cache.get_recurrent_state(0), exact_cache.get_recurrent_state(0), 1e-6)


def test_a_cache_that_records_its_past_gives_the_same_output():
    mixer, cache = build("gdn"), DynamicCache(config=CONFIG)
    cache.activate_past_recording()
    inputs = torch.randn(1, 9, HIDDEN_SIZE)
    parts = [run(mixer, part, cache=cache) for part in inputs.split([2, 1, 1, 5], dim=1)]
    assert_near(torch.cat(parts, dim=1), run(mixer, inputs))


@each_kind
def test_every_module_with_weights_is_called(kind):
    mixer, called = build(kind), set()
    for module in mixer.children():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    run(mixer, torch.randn(1, 5, HIDDEN_SIZE))
    assert called == set(mixer.children())


def fake_fla_kernel(decay_dims, calls):
    """A kernel with the signature and the checks of flash-linear-attention 0.5.2 and 0.6."""

    def kernel(
        q,
        k,
        v,
        g,
        beta,
        scale=None,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        *,
        cu_seqlens=None,
    ):
        calls.append(cu_seqlens)
        assert scale is None and output_final_state and use_qk_l2norm_in_kernel
        assert g.shape == (*v.shape[:3], k.shape[3])[:decay_dims] and beta.shape == v.shape[:3]
        assert initial_state.dtype == torch.float32
        inputs = [q, k, v, g.reshape(*beta.shape, -1), beta[..., None]]
        if cu_seqlens is not None:
            assert len(q) == 1 and cu_seqlens.dtype == torch.long
            inputs = [tensor[0].split(cu_seqlens.diff().tolist()) for tensor in inputs]
        results = [recurrence(*sequence) for sequence in zip(*inputs, initial_state, strict=True)]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs).view(v.shape), torch.stack(states)

    return kernel


@pytest.fixture
def fla_calls(monkeypatch):
    calls = []
    gdn = SimpleNamespace(chunk_gated_delta_rule=fake_fla_kernel(3, calls))
    kda = SimpleNamespace(chunk_kda=fake_fla_kernel(4, calls))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", gdn)
    monkeypatch.setitem(sys.modules, "fla.ops.kda", kda)
    layers.import_fla_kernels.cache_clear()
    yield calls
    layers.import_fla_kernels.cache_clear()


@each_kind
@pytest.mark.parametrize(("seed", "packed"), [(1, True), (5, False)])
def test_fla_gets_the_same_problem(kind, seed, packed, fla_calls, monkeypatch):
    monkeypatch.setattr(layers, "can_use_fla", lambda key, dtype: True)
    check_random_case(kind, seed)
    assert (fla_calls[0] is not None) == packed


def test_fla_is_used_only_for_16_bit_sequences_on_a_gpu(fla_calls, monkeypatch):
    def keys(is_cuda=True, length=9, head_dim=128):
        return SimpleNamespace(is_cuda=is_cuda, shape=(1, length, 2, head_dim))

    assert layers.can_use_fla(keys(), torch.bfloat16)
    assert not layers.can_use_fla(keys(), torch.float32)
    for other in (keys(is_cuda=False), keys(length=1), keys(head_dim=512)):
        assert not layers.can_use_fla(other, torch.bfloat16)

    monkeypatch.setitem(sys.modules, "fla.ops.kda", None)
    layers.import_fla_kernels.cache_clear()
    assert not layers.can_use_fla(keys(), torch.bfloat16)
