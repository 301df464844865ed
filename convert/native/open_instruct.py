"""What open-instruct trains, given the arguments that it saves as a step's config.

It builds the model from a preset or a config file, and takes only weights from the base model.
This follows `setup_model` in its `olmo_core_utils.py`, as of commit e6c3044.
"""

import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES, bad_field
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.native.step import nested_value
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.architecture.writer import block_pattern_fields
from olmo_hybrid.convert.parts import Attention
from olmo_hybrid.convert.settings.fields import Section, section
from olmo_hybrid.convert.settings.values import LENGTH

# open-instruct's OLMO_MODEL_CONFIG_MAP.
_PRESET_OF_REPO = {
    "allenai/OLMo-2-0425-1B": "olmo2_1B_v2",
    "allenai/OLMo-2-1124-7B": "olmo2_7B",
    "allenai/OLMo-2-1124-13B": "olmo2_13B",
    "allenai/OLMo-2-0325-32B": "olmo2_32B",
    "allenai/Olmo-3-1025-7B": "olmo3_7B",
    "allenai/Olmo-Hybrid-7B": "olmo3_hybrid_7B",
    "allenai/Olmo-Hybrid-Instruct-SFT-7B": "olmo3_hybrid_7B",
    "allenai/Olmo-Hybrid-Think-SFT-7B": "olmo3_hybrid_7B",
    "allenai/OLMoE-1B-7B-0924": "olmoe_1B_7B",
    "Qwen/Qwen3-0.6B": "qwen3_0_6B",
    "Qwen/Qwen3-0.6B-Base": "qwen3_0_6B",
    "Qwen/Qwen3-1.7B": "qwen3_1_7B",
    "Qwen/Qwen3-4B": "qwen3_4B",
    "Qwen/Qwen3-4B-Base": "qwen3_4B",
    "Qwen/Qwen3-8B": "qwen3_8B",
    "Qwen/Qwen3-14B": "qwen3_14B",
    "Qwen/Qwen3-32B": "qwen3_32B",
}
_YARN_DEFAULTS = {"factor": None, "beta_fast": 32, "beta_slow": 1, "old_context_len": 8192}


@dataclass(frozen=True)
class RunArguments:
    """The arguments of an open-instruct run that decide what model it trained."""

    base: str
    """The base model's path or Hub id."""
    revision: str | None
    config_name: str | None
    """A preset, or the path of an OLMo-core config."""
    max_seq_length: int | None
    yarn: Section | None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RunArguments | None":
        """Read arguments that are in sections or flat. Return None for any other config."""
        model = config["model"] if isinstance(config.get("model"), dict) else config
        if "model_type" in config or "d_model" in model or "model_name_or_path" not in model:
            return None
        length = model.get("max_seq_length") or nested_value(config, "training", "max_seq_length")
        length = whole_floats_as_ints(length)
        if length is not None and not LENGTH.accepts(length):
            raise bad_field("max_seq_length", length, LENGTH.wanted)
        yarn = {
            key: model.get(f"rope_scaling_{key}", default)
            for key, default in _YARN_DEFAULTS.items()
        }
        return cls(
            base=str(model["model_name_or_path"]),
            revision=str(model["model_revision"]) if model.get("model_revision") else None,
            config_name=str(model["config_name"]) if model.get("config_name") else None,
            max_seq_length=length,
            yarn=None if yarn["factor"] is None else section("YaRNRoPEScaling", **yarn),
        )

    @property
    def preset_name(self) -> str:
        """The name that open-instruct looks up. It may also be the path of a config file."""
        name = self.config_name or self.base
        return _PRESET_OF_REPO.get(name, name)


def find_preset(name: str) -> Section | None:
    """Return a preset's model config. Presets are stored as data, since OLMo-core imports torch."""
    presets = json.loads((files(__package__) / "presets.json").read_bytes())
    return presets.get(name)


def with_yarn(model: Section, yarn: Section | None) -> Section:
    """Return the config with `yarn` on its full-attention layers, and with no other YaRN."""
    model = current_model_config(model)
    architecture, _ = read_native(model)
    blocks = []
    for layer, block in zip(architecture.layers, model.pop("blocks"), strict=True):
        rope = block["sequence_mixer"].get("rope")
        if rope and layer.parts(Attention):
            if nested_value(rope, "scaling", CLASS) == CLASSES["YaRNRoPEScaling"]:
                del rope["scaling"]
            if yarn and layer.parts(Attention)[0].sliding_window is None:
                rope["scaling"] = yarn
        blocks.append((layer.block_name, block))
    return model | block_pattern_fields(blocks)
