"""A port's weights are matched to the source's by value, whatever their names and layout."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.convert import convert
from olmo_hybrid.convert.weights.transforms import Permute
from olmo_hybrid.parity import parity
from olmo_hybrid.parity.matching.experts import count_experts, experts_in, misplaced_experts
from olmo_hybrid.parity.matching.lines import rounded
from olmo_hybrid.parity.matching.mappings import has_stray_lines, to_mappings
from olmo_hybrid.parity.matching.search import Search
from olmo_hybrid.parity.runners.weights import Precision, differing_weights
from tests import architectures

HIDDEN = 24
EXPERTS = 12
MOE = "blocks.0.feed_forward_moe."
ROPE = Permute.pairs_to_halves(8, 8)


def random(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def rope(weight):
    return torch.from_numpy(ROPE.apply(weight.numpy()))


def by_head(*weights):
    return torch.cat([weight.unflatten(0, (2, -1)) for weight in weights], dim=1).flatten(0, 1)


def match(source, port, dtype="bfloat16"):
    """Search, and check that the mappings hold and cover each matched tensor exactly."""
    port = {name: weight.to(getattr(torch, dtype)) for name, weight in port.items()}
    search = Search(source, port, Precision(DTYPES[dtype], {}), lambda *names: 0)
    search.run(HIDDEN)
    num_experts = count_experts(source, HIDDEN)
    mappings = []
    expected = {}
    for found in search.matches:
        name = found.source.name
        mappings += to_mappings(found, 0, experts_in(name, num_experts))
        expected[name] = rounded(source[name], found.encoding.rounding)
    loaded = {name: weight.float() for name, weight in port.items()}
    assert differing_weights(mappings, expected, loaded) == []
    for name in port.keys() - search.unmatched.keys():
        covered = sum(mapping.target.size for mapping in mappings if mapping.target.name == name)
        assert covered == port[name].numel()
    return search, mappings


def is_complete(search):
    return not search.unmatched and not search.unused


DENSE = random(
    q=(32, HIDDEN), k=(16, HIDDEN), v=(16, HIDDEN), o=(HIDDEN, 32), qb=(32,), kb=(16,), vb=(16,)
)
DENSE["norm"] = 1 + random(norm=(HIDDEN,))["norm"] / 10


def replaced(old, **new):
    return {name: weight for name, weight in DENSE.items() if name not in old.split()} | new


q, k, v, o, qb, kb, vb, norm = DENSE.values()
LAYOUTS = {
    "same": DENSE,
    "transposed": replaced("q o", a=q.T, b=o.T),
    "fused": replaced("q k v qb kb vb", w=torch.cat([v, q, k]), b=torch.cat([vb, qb, kb])),
    "fused and transposed": replaced("q k v", w=torch.cat([q, k, v]).T),
    "fused along the inputs": replaced("k v", w=torch.cat([k, v], dim=1)),
    "fused with a transpose": replaced("q o", w=torch.cat([q, o.T])),
    "by head": replaced("q k v qb kb vb", w=by_head(q, k, v), b=by_head(qb, kb, vb)),
    "alternating rows": replaced("k v", w=torch.stack([k, v], dim=1).flatten(0, 1)),
    "split rows": replaced("q", a=q[:5], b=q[5:]),
    "split columns": replaced("q", a=q[:, :7], b=q[:, 7:]),
    "split vector": replaced("qb", a=qb[:16], b=qb[16:24], c=qb[24:]),
    "reshaped": replaced("q k o", a=q.view(4, 8, HIDDEN), b=k.flatten(), c=o.view(HIDDEN, 4, 8)),
    "heads first": replaced("q", a=q.view(4, 8, HIDDEN).transpose(1, 2)),
    "rope": replaced("q k qb kb", a=rope(q), b=rope(k).T, c=rope(qb), d=rope(kb)),
    "rope and fused": replaced(
        "q k v qb kb vb",
        w=torch.cat([rope(q), rope(k), v]),
        b=torch.cat([rope(qb), rope(kb), vb]),
    ),
    "minus one": replaced("norm", a=norm - 1),
    "rounded and then minus one": replaced("norm", a=norm.bfloat16().float() - 1),
    "repeated heads": replaced("k", a=k.view(2, 8, HIDDEN).repeat_interleave(2, dim=0)),
}


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_match_until_one_value_changes(layout):
    port = LAYOUTS[layout]
    assert is_complete(match(DENSE, port)[0])
    for name in port:
        changed = port[name].clone(memory_format=torch.contiguous_format)
        changed.view(-1)[-2] += 0.25
        assert name in match(DENSE, port | {name: changed})[0].unmatched


def test_missing_and_extra_weights_are_named():
    search, _ = match(DENSE, replaced("q v", a=q[:30], b=torch.zeros(HIDDEN)), "float32")
    assert (search.unused, list(search.unmatched)) == (["q", "v"], ["b"])


def test_two_swapped_rows_of_a_table_are_no_layout():
    source = random(table=(100, HIDDEN))
    swapped = source["table"][[*range(97), 98, 97, 99]]
    for table, is_stray in ((swapped, True), (source["table"].roll(50, 0), False)):
        search, _ = match(source, {"a": table})
        assert has_stray_lines(search.matches[0]) == is_stray


def test_equal_tensors_are_each_used_once():
    source = {
        "a": torch.ones(HIDDEN),
        "b": torch.ones(HIDDEN),
        "c": torch.zeros(HIDDEN, HIDDEN),
        "d": torch.zeros(HIDDEN, HIDDEN),
    }
    port = {"w": torch.zeros(2 * HIDDEN, HIDDEN), "x": torch.ones(HIDDEN), "y": torch.ones(HIDDEN)}
    search, mappings = match(source, port)
    assert is_complete(search) and len(mappings) == 4
    del port["y"]
    assert match(source, port)[0].unused == ["b"]


def experts(*, identical):
    """Return a source with experts as OLMo-core stores them, and its weights by expert."""
    weights = random(w1=(EXPERTS, 16, HIDDEN), w3=(EXPERTS, 16, HIDDEN), router=(EXPERTS, HIDDEN))
    for name in ("w1", "w3"):
        if identical:
            weights[name][:] = weights[name][0].clone()
    # Rows that never learned anything are equal.
    weights["w1"][7, :3] = 0
    weights["w3"][2, 5] = 0
    source = {
        f"{MOE}experts.mlp.w1": weights["w1"].flatten(0, 1),
        f"{MOE}experts.mlp.w3": weights["w3"].transpose(1, 2).flatten(0, 1),
        f"{MOE}router.weight": weights["router"].flatten(),
    }
    return source, weights


EXPERT_LAYOUTS = {
    "stacked": lambda w1, w3: {"w": torch.cat([w1, w3], dim=1)},
    "transposed": lambda w1, w3: {"w": torch.cat([w3, w1], dim=1).transpose(1, 2)},
    "unstacked": lambda w1, w3: {
        f"experts.{expert}.{name}": weight[expert]
        for expert in range(EXPERTS)
        for name, weight in (("gate", w1), ("up", w3))
    },
}


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
@pytest.mark.parametrize("identical", [False, True])
def test_experts_in_any_layout(layout, identical):
    source, weights = experts(identical=identical)
    port = EXPERT_LAYOUTS[layout](weights["w1"], weights["w3"]) | {"router": weights["router"]}
    search, _ = match(source, port)
    assert is_complete(search) and misplaced_experts(search.matches, EXPERTS) == []


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
@pytest.mark.parametrize("fault", ["experts", "projections", "rows", "router"])
def test_values_that_moved_in_one_expert_are_found(layout, fault):
    source, weights = experts(identical=False)
    w1, w3, router = (weight.clone() for weight in weights.values())
    if fault == "experts":
        w1[[9, 10]], w3[[9, 10]] = w1[[10, 9]], w3[[10, 9]]
    elif fault == "projections":
        w1[11], w3[11] = weights["w3"][11], weights["w1"][11]
    elif fault == "rows":
        w1[4] = w1[4, np.roll(range(16), 1)]
    else:
        router[[9, 10]] = router[[10, 9]]
    search, _ = match(source, EXPERT_LAYOUTS[layout](w1, w3) | {"router": router})
    assert is_complete(search) and misplaced_experts(search.matches, EXPERTS)


class TransposedLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.T.contiguous())

    def forward(self, hidden):
        return hidden @ self.kernel


class OffsetNorm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.offset = nn.Parameter(norm.weight - 1)

    def forward(self, hidden):
        return F.rms_norm(hidden, self.offset.shape, self.offset + 1, eps=1e-6)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    step = architectures.save(architectures.PLAIN["olmoe"], folder / "run")
    convert(step, folder / "export")
    return step, folder / "export"


@pytest.fixture
def port(moe):
    model = AutoModelForCausalLM.from_pretrained(moe[1], dtype=torch.float32)
    model.lm_head = TransposedLinear(model.lm_head)
    for layer in model.model.layers:
        layer.self_attn.q_proj = TransposedLinear(layer.self_attn.q_proj)
        layer.input_layernorm = OffsetNorm(layer.input_layernorm)
    return model


def test_port_with_its_own_layout_is_verified_with_gradients(moe, port):
    report = parity(moe[0], port, gradients=True)
    assert report.passed and not report.unchecked, report.verdict
    assert report.checks["weights"] == report.checks["gradients"] == "passed"
    transforms = {piece["port"]: piece["transform"] for piece in report.to_dict()["weight_mapping"]}
    assert transforms["lm_head.kernel"] == "transposed"
    assert transforms["model.layers.1.input_layernorm.offset"] == "minus 1"


@pytest.mark.parametrize(
    "name", ["lm_head.kernel", "model.embed_tokens.weight", "model.layers.1.mlp.experts.down_proj"]
)
def test_one_changed_value_fails_the_weights_check(name, moe, port):
    port.get_parameter(name).data.view(-1)[-1] *= 2
    assert parity(moe[0], port).checks["weights"] == "failed"


def test_weights_without_a_match_are_unchecked(moe, port):
    attention = port.model.layers[0].self_attn
    attention.q_proj.kernel.data *= 2
    attention.q_proj.register_forward_hook(lambda module, inputs, output: output / 2)
    report = parity(moe[0], port)
    assert report.passed and report.unchecked
    assert report.unmatched_weights == {
        "port": ["model.layers.0.self_attn.q_proj.kernel"],
        "source": ["blocks.0.attention.w_q.weight"],
    }
