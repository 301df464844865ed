"""Build open-instruct's presets with OLMo-core. Run this module to write them for the converter."""

import inspect
import json
from pathlib import Path

from olmo_core.nn.attention import AttentionConfig
from olmo_core.nn.attention.recurrent import GatedDeltaNetConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

FILE = Path(__file__).parents[1] / "convert" / "native" / "presets.json"
# The converter replaces it with the size of the stored embeddings.
VOCAB_SIZE = 100352


def olmo3_hybrid_7b():
    """open-instruct's own preset, as of its commit e6c3044. It has no RoPE and no window."""
    dense = TransformerConfig.olmo2_7B(vocab_size=VOCAB_SIZE)
    attention = AttentionConfig(
        n_heads=30,
        n_kv_heads=30,
        head_dim=128,
        bias=False,
        qk_norm=dense.block.layer_norm,
        use_head_qk_norm=False,
    )
    delta_net = GatedDeltaNetConfig(
        n_heads=30, n_v_heads=30, head_dim=96, expand_v=2.0, allow_neg_eigval=True, norm_eps=1e-5
    )
    blocks = {
        "gdn": dense.block.replace(name=TransformerBlockType.default, sequence_mixer=delta_net),
        "attn": dense.block.replace(sequence_mixer=attention),
    }
    return dense.replace(d_model=3840, block=blocks, block_pattern=["gdn", "gdn", "gdn", "attn"])


def build_presets():
    presets = {"olmo3_hybrid_7B": olmo3_hybrid_7b()}
    for name, member in vars(TransformerConfig).items():
        if not isinstance(member, classmethod):
            continue
        method = getattr(TransformerConfig, name)
        try:
            inspect.signature(method).bind(vocab_size=VOCAB_SIZE)
        except TypeError:
            # A builder such as llama_like, which needs sizes that open-instruct does not pass.
            continue
        presets[name] = method(vocab_size=VOCAB_SIZE)
    return {name: config.as_config_dict() for name, config in presets.items()}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(model)}" for name, model in build_presets().items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
