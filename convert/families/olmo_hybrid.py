"""OLMo Hybrid: pre-norm GatedDeltaNet layers among post-norm attention layers."""

from contextlib import suppress
from typing import ClassVar

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.convert.architecture import Architecture
from olmo_hybrid.convert.families import keys, rope_keys
from olmo_hybrid.convert.families.family import Family, Loading
from olmo_hybrid.convert.families.hf_config import Config, HfConfig, PartKeys
from olmo_hybrid.convert.families.keys import (
    MLP_KEYS,
)
from olmo_hybrid.convert.families.modules import (
    DELTA_NET,
    MLP,
    POST_NORMS,
    PRE_NORMS,
    WeightTable,
    attention,
)
from olmo_hybrid.convert.families.registry import register
from olmo_hybrid.convert.parts import Attention, DeltaNet, Mlp
from olmo_hybrid.convert.parts.attention import OVER_ALL_HEADS
from olmo_hybrid.convert.parts.part import FULL, LINEAR, SLIDING
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values

# transformers has the output norm's epsilon as a constant, whatever rms_norm_eps says.
_DELTA_NET_KEYS = PartKeys(
    DeltaNet, shared={"conv_activation": "hidden_act"}, fixed={"norm_eps": 1e-5}
)


@register
class OlmoHybrid(Family):
    model_type = "olmo_hybrid"
    class_name = "OlmoHybridForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 65_536,
        "linear_allow_neg_eigval": True,
    }
    weights = WeightTable(
        modules={Attention.kind: attention(), DeltaNet.kind: DELTA_NET, Mlp.kind: MLP},
        norms={"pre": PRE_NORMS, "post": POST_NORMS},
        order_by_layer_type={LINEAR: "pre", FULL: "post", SLIDING: "post"},
    )
    loading = Loading(
        # These are the names that `save_pretrained` writes.
        renamed={
            r"\.attention_layer_norm\.": ".input_layernorm.",
            r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
        },
        misnamed={
            r"\.linear_attn\.out_proj\.": ".linear_attn.o_proj.",
            r"\.linear_attn\.norm\.": ".linear_attn.o_norm.",
        },
    )

    def write(self, arch: Architecture) -> Config:
        attentions = arch.parts(Attention)
        if any(mixer.rope for mixer in attentions):
            rope_parameters = rope_keys.first_rope_parameters(attentions)
        else:
            # A null `rope_parameters` would mean theta 10000.
            rope_parameters = {"rope_type": "default", "rope_theta": None}
        return {
            **keys.write_model(self, arch),
            **_DELTA_NET_KEYS.write(arch.parts(DeltaNet)[0]),
            **MLP_KEYS.write(arch.parts(Mlp)[0]),
            "layer_types": keys.layer_types(arch, windows=False),
            "rope_parameters": rope_parameters,
        }

    def read(self, stored: Config) -> Architecture:
        config = HfConfig(stored, self.defaults)
        config.get("linear_allow_neg_eigval", values.FLAG)
        mlp = MLP_KEYS.read(config)
        full_attention = keys.read_attention(config, OVER_ALL_HEADS, rope_reader=_read_rope)
        layers = {
            LINEAR: keys.make_layer(config, "pre", _DELTA_NET_KEYS.read(config), mlp),
            FULL: keys.make_layer(config, "post", full_attention, mlp),
        }
        period = min(4, config.num_layers)
        default_types = keys.full_attention_every(period, config.num_layers, LINEAR)
        layer_types = config.layer_types(default_types, LINEAR, FULL)
        return keys.read_model(config, [layers[layer_type] for layer_type in layer_types])

    def resolve_config(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        """Take RoPE from `--rope-theta`, if the config says nothing about it."""
        if stored.get("rope_parameters") or stored.get("rope_scaling") or "rope_theta" in stored:
            return super().resolve_config(stored, rope_theta)
        if rope_theta is None:
            raise Refusal(
                "missing_option",
                "The config has no rope_parameters, which is ambiguous. transformers runs that "
                "with theta 10000, but hybrids trained without RoPE have been published so.",
                "Pass --rope-theta none for no RoPE, or --rope-theta 10000.",
            )
        theta = _parse_theta(rope_theta)
        notes = []
        if theta != 10_000:
            notes.append(
                "transformers runs the original folder with theta 10000, so parity with it fails."
            )
        return stored | {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}, notes


def _parse_theta(option: str) -> float | None:
    if option.lower() == "none":
        return None
    with suppress(ValueError):
        if values.THETA.accepts(float(option)):
            return float(option)
    raise Refusal(
        "invalid_option",
        f"--rope-theta is {shorten(option)}.",
        f"Give none, or {values.THETA.wanted}.",
    )


def _read_rope(config: HfConfig, head_dim: int, layer_type: str) -> Rope | None:
    parameters = rope_keys.flat_rope_parameters(config)
    if parameters["rope_theta"] is None:
        return None
    return rope_keys.parse_rope(config, parameters, head_dim)
