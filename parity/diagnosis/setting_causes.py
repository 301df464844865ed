"""Wrong settings: the ones worth trying, and how to explain each."""

from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import Version

from olmo_hybrid.parity.checks.settings import (
    Settings,
    difference_in_words,
    plain_rope,
    plain_theta,
    shown,
)
from olmo_hybrid.parity.findings import Diagnosis

KNOWN_BUG = "known transformers bug"

_CUSTOM_CODE = "convert with --custom-code"
_COMMON_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
_COMMON_THETAS = (1e4, 5e5, 1e5, 1e6, 5e6, 8e6, 1e7)


# For each setting, the cause and the fix, in which `{}` is the right value.
_WORDINGS = {
    "norm_order": ("norm order", f"No config key sets it: {_CUSTOM_CODE}."),
    "norm_eps": ("norm epsilon", "Set rms_norm_eps to {}."),
    "qk_norm_eps": ("norm epsilon", "Set rms_norm_eps to {}."),
    "output_norm_eps": ("norm epsilon", f"No stock key sets it alone: {_CUSTOM_CODE}."),
    "activation": ("activation", "Set hidden_act to {}."),
    "conv_activation": ("activation", "Set hidden_act to {}."),
    "negative_eigenvalues": ("beta range", "Set linear_allow_neg_eigval to {}."),
    "window": ("window", f"Mend sliding_window and layer_types; for a hybrid, {_CUSTOM_CODE}."),
    "score_scale": ("attention scale", "Set query_pre_attn_scalar to head_dim."),
    "normalized_routing": ("routing scale", "Set norm_topk_prob to {}."),
    "routing_norm": ("routing scale", "Set normalize_expert_weights to {}."),
    "restore_weight_scale": ("routing scale", "Set restore_weight_scale to {}."),
    "original_top_k": ("routing scale", "Set original_num_experts_per_tok to {}."),
    "gating_function": ("gating function", "Set gating_function to {}."),
    "output_gate": ("output gate", "Gate with {} in the modeling file."),
    "attention_gate": ("output gate", "Set attention_gate_type to {}, with the source's g_proj."),
    "scalable_softmax": ("scalable softmax", "Set scalable_softmax to {}."),
}


def guesses(loaded: Settings, first_bad_position: int | None, head_dim: int) -> Iterator[Settings]:
    """Likely right values, for a trace that holds no settings."""
    yield {"norm_order": "pre-norm" if loaded["norm_order"] == "post-norm" else "post-norm"}
    for name in ("silu", "gelu_pytorch_tanh"):
        yield {key: name for key in ("activation", "conv_activation") if key in loaded}
    for eps in _COMMON_EPSILONS:
        yield {key: eps for key in ("norm_eps", "qk_norm_eps") if key in loaded}
        if "output_norm_eps" in loaded:
            yield {"output_norm_eps": eps}
    yield from ({key: not value} for key, value in loaded.items() if isinstance(value, bool))
    if "rope" in loaded:
        count = len(loaded["rope"]["frequencies"]) if loaded["rope"] else head_dim // 2
        yield from ({"rope": None}, {"score_scale": head_dim**-0.5})
        yield from ({"rope": plain_rope(theta, count)} for theta in _COMMON_THETAS)
        # A window first shows at the position that equals its size.
        yield from ({"window": window} for window in (None, first_bad_position))


def explain_setting(
    layer: int, key: str, wanted: Any, loaded: Any, config: dict[str, Any]
) -> Diagnosis:
    """`config` is the export's config.json as it is stored."""
    detail = difference_in_words(key, wanted, loaded)
    if key != "rope":
        cause, fix = _WORDINGS[key]
        return Diagnosis(
            layer, cause, detail, fix.format("null" if wanted is None else shown(wanted))
        )
    if bug := _olmo3_rope_bug(layer, wanted, config):
        return Diagnosis(layer, KNOWN_BUG, f"{detail}: {bug[0]}", bug[1])
    if wanted is None:
        fix = (
            'Set rope_parameters to {"rope_theta": null, "rope_type": "default"}; '
            "null alone means theta 10000."
        )
        return Diagnosis(layer, "RoPE on", detail, fix)
    theta = plain_theta(wanted)
    fix = "Convert again to get the source's rope_parameters."
    if theta:
        fix = f'Set rope_parameters to {{"rope_theta": {theta:.10g}, "rope_type": "default"}}.'
    if loaded is None:
        return Diagnosis(layer, "RoPE off", detail, fix)
    return Diagnosis(
        layer, "RoPE theta" if theta and plain_theta(loaded) else "RoPE scaling", detail, fix
    )


def _olmo3_rope_bug(
    layer: int, wanted: Settings | None, config: dict[str, Any]
) -> tuple[str, str] | None:
    """Cases where the config says the right thing and this transformers does not do it."""
    if config["model_type"] != "olmo3" or wanted is None:
        return None
    release, theta = transformers.__version__, plain_theta(wanted)
    types = config.get("layer_types") or []
    sliding = types[layer] == "sliding_attention" if types else layer % 4 != 3
    given = config.get("rope_parameters") or {}
    right_theta = theta is not None and theta == given.get("rope_theta", config.get("rope_theta"))
    if Version(release) < Version("5.13"):
        if sliding and right_theta:
            return (
                f"transformers {release} scales RoPE on sliding layers too",
                "Use transformers 5.13 or later.",
            )
        return None
    fix = "Nest rope_parameters under full_attention and sliding_attention, as convert does."
    if "rope_theta" in given and (
        right_theta or (theta is None and given.get("rope_type") != "default")
    ):
        return f"transformers {release} loses a flat rope_parameters for olmo3", fix
    if sliding and right_theta and "sliding_attention" not in given:
        return f"transformers {release} gives a top-level rope_theta only to full layers", fix
    return None
