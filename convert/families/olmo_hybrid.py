"""OLMo Hybrid: pre-norm GatedDeltaNet layers among post-norm attention layers."""

from typing import ClassVar

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.convert.architecture import Architecture, LayerSpec
from olmo_hybrid.convert.families import keys
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.families.keys import FULL, LINEAR, Config
from olmo_hybrid.convert.families.modules import DELTA_NET, MLP, POST_NORMS, PRE_NORMS, attention
from olmo_hybrid.convert.parts import Attention, DeltaNet, Mlp
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values as v

# transformers has this as a constant, whatever rms_norm_eps says.
OUTPUT_NORM_EPS = 1e-5


class OlmoHybrid(Family):
    model_type = "olmo_hybrid"
    class_name = "OlmoHybridForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 65_536,
        "linear_allow_neg_eigval": True,
    }
    modules: ClassVar = {Attention.kind: attention(), DeltaNet.kind: DELTA_NET, Mlp.kind: MLP}
    norms: ClassVar = {"pre": PRE_NORMS, "post": POST_NORMS}
    # What `save_pretrained` writes.
    renamed: ClassVar = {
        r"\.attention_layer_norm\.": ".input_layernorm.",
        r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
    }
    misnamed: ClassVar = {
        r"\.linear_attn\.out_proj\.": ".linear_attn.o_proj.",
        r"\.linear_attn\.norm\.": ".linear_attn.o_norm.",
    }

    def write(self, arch: Architecture) -> Config:
        mixer, layers = arch.parts(DeltaNet)[0], arch.parts(Attention)
        # A null `rope_parameters` would mean theta 10000.
        no_rope = {"rope_type": "default", "rope_theta": None}
        return {
            **super().write(arch),
            **keys.write_delta_net(mixer),
            **keys.write_mlp(arch.parts(Mlp)[0]),
            "linear_allow_neg_eigval": mixer.negative_eigenvalues,
            "layer_types": keys.layer_types(arch, windows=False),
            "rope_parameters": keys.rope_parameters(layers)
            if any(a.rope for a in layers)
            else no_rope,
        }

    def read_layers(self, config: HfConfig, count: int) -> list[LayerSpec]:
        negative, mlp = config.get("linear_allow_neg_eigval", v.FLAG), keys.read_mlp(config)
        linear = keys.read_delta_net(config, negative_eigenvalues=negative, eps=OUTPUT_NORM_EPS)
        full = keys.read_attention(config, "over all heads", rope=_rope)
        layers = {
            LINEAR: keys.make_layer(config, linear, mlp, "pre"),
            FULL: keys.make_layer(config, full, mlp, "post"),
        }
        types = config.layer_types(keys.full_every(min(4, count), count, LINEAR), *layers)
        return [layers[kind] for kind in types]

    def as_meant(self, stored: Config, rope_theta: str | None) -> tuple[Config, list[str]]:
        if stored.get("rope_parameters") or stored.get("rope_scaling") or "rope_theta" in stored:
            return super().as_meant(stored, rope_theta)
        if rope_theta is None:
            raise Refusal(
                "missing_option",
                "The config has no rope_parameters, which is ambiguous. transformers runs that "
                "with theta 10000, but hybrids trained without RoPE have been published so.",
                "Pass --rope-theta none for no RoPE, or --rope-theta 10000.",
            )
        try:
            theta = None if rope_theta.lower() == "none" else float(rope_theta)
        except ValueError:
            theta = 0.0
        if not (theta is None or v.THETA.accepts(theta)):
            raise Refusal(
                "invalid_option",
                f"--rope-theta is {shorten(rope_theta)}.",
                f"Give none, or {v.THETA.wanted}.",
            )
        note = "transformers runs the original folder with theta 10000, so parity with it fails."
        parameters = {"rope_type": "default", "rope_theta": theta}
        return stored | {"rope_parameters": parameters}, [] if theta == 10_000 else [note]

    def norm_names(self, layer: LayerSpec) -> tuple[str, ...]:
        # The class goes by the layer's type, whatever order the source has.
        return self.norms["pre" if layer.mixer.layer_type == LINEAR else "post"]


def _rope(config: HfConfig, head_dim: int, sliding: bool) -> Rope | None:
    parameters = config.flat_rope_parameters()
    return None if parameters["rope_theta"] is None else config.rope(parameters, head_dim)
