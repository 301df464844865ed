"""Faults to plant in an export. `python -m tests.faults` prints the table in docs/faults.md."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from olmo_hybrid.convert import convert
from olmo_hybrid.convert.families import family_named
from olmo_hybrid.parity import parity
from olmo_hybrid_ref import load_model
from tests import architectures as a
from tests.support import editing, fixture, save_current_schema, token_ids

GDN, ATTENTION = "model.layers.1.linear_attn.", "model.layers.3.self_attn."
MLP, LAYER = "model.layers.2.mlp.", "model.layers.2."
SPARSE, GATED = "model.layers.1.mlp.", "model.layers.2.self_attn."
DECAY = "A_log or dt_bias mishandled"


class Fault(NamedTuple):
    name: str
    plant: Callable
    """Takes the export's tensors and config."""
    layer: int | None
    cause: str
    source: str = "trained"
    in_outputs: bool = True
    """Whether the default input's outputs show it."""
    undoable: bool = True
    """Whether the export still holds all that fixing it takes."""


def change(name, function):
    return lambda tensors, config: tensors.update({name: function(tensors[name])})


def swap(first, second):
    return lambda t, config: t.update({first: t[second], second: t[first]})


def rename(old, new):
    return lambda tensors, config: tensors.update({new: tensors.pop(old)})


def configure(**settings):
    return lambda tensors, config: config.update(settings)


def rope(theta, kind="default", **more):
    return configure(rope_parameters={"rope_type": kind, "rope_theta": theta, **more})


def reverse_convolution(tensors, config):
    names = [f"{GDN}{letter}_conv1d.weight" for letter in "qkv"]
    fused = torch.cat([tensors[name] for name in reversed(names)])
    tensors.update(zip(names, fused.split([len(tensors[name]) for name in names]), strict=True))


def interleave_rope(tensors, config):
    for part in ("q_proj", "k_proj", "q_norm", "k_norm"):
        weight = tensors[name := f"{ATTENTION}{part}.weight"]
        tensors[name] = weight.view(2, 2, 16, -1).transpose(1, 2).reshape(weight.shape)


def offset_norms(tensors, config):
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"{LAYER}{norm}.weight"] -= 1


def tie_head(tensors, config):
    del tensors["lm_head.weight"]
    config["tie_word_embeddings"] = True


def as_stock(tensors, config):
    """What a converter that ignores everything --custom-code is for would write."""
    architecture = family_named("olmo_core").read(config)
    for index, layer in enumerate(architecture.layers):
        if layer.norm_orders == ["post"] and layer.layer_type == "linear_attention":
            names = [
                f"model.layers.{index}.{n}_layernorm.weight"
                for n in ("input", "post_attention", "post_feedforward")
            ]
            tensors[names[0]], tensors[names[1]] = tensors[names[1]], tensors.pop(names[2])
    for key in family_named("olmo_core").write(architecture):
        del config[key]
    config.update(family_named("olmo_hybrid").write(architecture))


def swap_experts(tensors, config):
    for part in ("gate", "up", "down"):
        swap(*(f"{SPARSE}experts.{n}.{part}_proj.weight" for n in (2, 5)))(tensors, config)


def swap_every_up_and_gate(tensors, config):
    for n in range(config["n_routed_experts"]):
        swap(*(f"{SPARSE}experts.{n}.{part}_proj.weight" for part in ("up", "gate")))(
            tensors, config
        )


def transpose_every_down(tensors, config):
    for n in range(config["n_routed_experts"]):
        change(f"{SPARSE}experts.{n}.down_proj.weight", torch.t)(tensors, config)


def drop(setting, value, tensor):
    return lambda t, config: (config.update({setting: value}), t.pop(tensor))


def noisy(weight):
    return weight + 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


FAULTS = [
    Fault(
        "GDN `o_proj` named `out_proj`",
        rename(GDN + "o_proj.weight", GDN + "out_proj.weight"),
        1,
        "renamed tensor",
    ),
    Fault(
        "GDN `o_norm` named `norm`",
        rename(GDN + "o_norm.weight", GDN + "norm.weight"),
        1,
        "renamed tensor",
    ),
    Fault("`dt_bias` left out", lambda t, _: t.pop(GDN + "dt_bias"), 1, "missing tensor"),
    Fault(
        "MLP gate and up swapped",
        swap(MLP + "gate_proj.weight", MLP + "up_proj.weight"),
        2,
        "swapped tensors",
    ),
    Fault(
        "GDN `a_proj` and `b_proj` swapped",
        swap(GDN + "a_proj.weight", GDN + "b_proj.weight"),
        1,
        "swapped tensors",
    ),
    Fault(
        "Attention k and v swapped",
        swap(ATTENTION + "k_proj.weight", ATTENTION + "v_proj.weight"),
        3,
        "swapped tensors",
    ),
    Fault(
        "A block's norms swapped",
        swap(LAYER + "input_layernorm.weight", LAYER + "post_attention_layernorm.weight"),
        2,
        "swapped tensors",
    ),
    Fault(
        "`A_log` and `dt_bias` swapped", swap(GDN + "A_log", GDN + "dt_bias"), 1, "swapped tensors"
    ),
    Fault(
        "One tensor swapped between layers",
        swap("model.layers.0.mlp.up_proj.weight", MLP + "up_proj.weight"),
        0,
        "swapped tensors",
    ),
    Fault(
        "Square `o_proj` transposed",
        change(ATTENTION + "o_proj.weight", torch.t),
        3,
        "transposed tensor",
    ),
    Fault(
        "`down_proj` transposed", change(MLP + "down_proj.weight", torch.t), 2, "transposed tensor"
    ),
    Fault(
        "Convolution in the order v, k, q", reverse_convolution, 1, "misplaced convolution thirds"
    ),
    Fault("`A_log` exponentiated", change(GDN + "A_log", torch.exp), 1, DECAY),
    Fault("`A_log` negated", change(GDN + "A_log", torch.neg), 1, DECAY),
    Fault("`dt_bias` zeroed", change(GDN + "dt_bias", torch.zeros_like), 1, DECAY),
    Fault("Norm weights stored minus one", offset_norms, 2, "norm offset"),
    Fault("q and k left interleaved", interleave_rope, 3, "RoPE pairing"),
    Fault(
        "`down_proj` 1% too large",
        change(MLP + "down_proj.weight", lambda w: w * 1.01),
        2,
        "scaled tensor",
    ),
    Fault(
        "GDN `g_proj` 1% too large",
        change(GDN + "g_proj.weight", lambda w: w * 1.01),
        1,
        "scaled tensor",
    ),
    Fault(
        "GDN `q_proj` 1% too large",
        change(GDN + "q_proj.weight", lambda w: w * 1.01),
        1,
        "scaled tensor",
    ),
    Fault(
        "`up_proj` stored by way of float16",
        change(MLP + "up_proj.weight", lambda w: w.half().float()),
        2,
        "rounded twice",
        in_outputs=False,
    ),
    Fault(
        "One NaN row",
        change(MLP + "up_proj.weight", lambda w: w.index_fill(0, torch.tensor(3), torch.nan)),
        2,
        "damaged tensor",
    ),
    Fault("Noise on `v_proj`", change(ATTENTION + "v_proj.weight", noisy), 3, "unknown"),
    Fault(
        "An unused embedding row zeroed",
        change("model.embed_tokens.weight", lambda w: w.index_fill(0, torch.tensor(505), 0)),
        None,
        "damaged tensor",
        in_outputs=False,
    ),
    Fault("Head tied to the embeddings", tie_head, None, "tied embeddings"),
    Fault("Negative eigenvalues off", configure(linear_allow_neg_eigval=False), 0, "beta range"),
    Fault("RoPE dropped", rope(None), 3, "RoPE off"),
    Fault(
        "`rope_parameters` null for no RoPE",
        configure(rope_parameters=None),
        1,
        "RoPE on",
        "no RoPE",
    ),
    Fault("Theta 10000 for 500000", rope(10_000.0), 3, "RoPE theta"),
    Fault("Linear RoPE scaling added", rope(500_000.0, "linear", factor=2.0), 3, "RoPE scaling"),
    Fault("YaRN dropped", rope(500_000.0), 1, "RoPE scaling", "YaRN"),
    Fault(
        "Dynamic RoPE past 4,096 tokens",
        lambda t, c: (
            rope(500_000.0, "dynamic", factor=2.0)(t, c),
            c.update(max_position_embeddings=4096),
        ),
        3,
        "RoPE scaling",
        in_outputs=False,
    ),
    Fault("`rms_norm_eps` 1e-5 for 1e-6", configure(rms_norm_eps=1e-5), 0, "norm epsilon"),
    Fault("GDN epsilon 1e-5 for 1e-6", as_stock, 0, "norm epsilon", "GDN epsilon"),
    Fault("Post-norm GDN run as pre-norm", as_stock, 0, "norm order", "post-norm"),
    Fault("GELU for SiLU", configure(hidden_act="gelu"), 0, "activation"),
    Fault("Window of 100 dropped", as_stock, 1, "window", "window 100"),
    Fault("Window of 4,096 dropped", as_stock, 1, "window", "window 4096", in_outputs=False),
    Fault("Two experts swapped", swap_experts, 1, "swapped tensors", "OLMo 3.5"),
    Fault(
        "Every expert's up and gate swapped",
        swap_every_up_and_gate,
        1,
        "swapped tensors",
        "OLMo 3.5",
    ),
    Fault(
        "Every expert's square `down_proj` transposed",
        transpose_every_down,
        1,
        "transposed tensor",
        "OLMo 3.5",
    ),
    Fault(
        "The shared expert's `up_proj` transposed",
        change(SPARSE + "shared_expert.up_proj.weight", torch.t),
        1,
        "transposed tensor",
        "OLMo 3.5",
    ),
    Fault(
        "Routing weights not scaled by top-k",
        configure(restore_weight_scale=False),
        1,
        "routing scale",
        "OLMo 3.5",
    ),
    Fault(
        "Sigmoid routing for softmax",
        configure(gating_function="sigmoid"),
        1,
        "gating function",
        "OLMo 3.5",
    ),
    Fault(
        "Attention's output gate dropped",
        drop("attention_gate_type", None, GATED + "g_proj.weight"),
        2,
        "output gate",
        "OLMo 3.5",
        undoable=False,
    ),
    Fault(
        "Scalable softmax off",
        drop("scalable_softmax", False, GATED + "ssmax_scale"),
        2,
        "scalable softmax",
        "OLMo 3.5",
        undoable=False,
    ),
]

_SOURCES = {
    "trained": save_current_schema,
    "OLMo 3.5": lambda run: a.save(a.olmo35(), run),
    "YaRN": lambda run: fixture("hybrid-grouped"),
    "post-norm": lambda run: fixture("hybrid-postnorm"),
    "no RoPE": lambda run: a.save(a.hybrid(attn=a.attention(rope=None)), run),
    "GDN epsilon": lambda run: a.save(a.hybrid(a.delta_net(norm_eps=1e-6)), run),
    "window 100": lambda run: a.save(a.hybrid(attn=a.attention(sliding_window=a.window(100))), run),
    "window 4096": lambda run: a.save(
        a.hybrid(attn=a.attention(sliding_window=a.window(4096))), run
    ),
}


def planted(fault, folder, dtype="float32"):
    step, export = _SOURCES[fault.source](folder / "run"), folder / "faulty"
    convert(step, export, dtype=dtype, custom_code=True)
    with (
        editing(export / "model.safetensors") as tensors,
        editing(export / "config.json") as config,
    ):
        fault.plant(tensors, config)
    return step, export


@torch.no_grad()
def short_check_catches(step, export):
    """60 tokens and the logits alone, at the same 1e-3."""
    ids = token_ids(60)
    try:
        logits = AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)(ids).logits
    except RuntimeError:
        return True
    return not (logits - load_model(step)(ids)).abs().max() <= 1e-3


def table_row(fault, step, export, report):
    first = report.first_failure
    place = (
        "missed" if first is None else first.name if first.layer is None else f"layer {first.layer}"
    )
    causes = ", ".join(dict.fromkeys(diagnosis.cause for diagnosis in report.diagnoses))
    caught = [report.checks["function"] == "failed", short_check_catches(step, export)]
    cells = [fault.name, place, causes, *("caught" if c else "**missed**" for c in caught)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for fault in FAULTS:
        folder = Path(tempfile.mkdtemp())
        pair = planted(fault, folder)
        print(table_row(fault, *pair, parity(*pair)))
        shutil.rmtree(folder)
