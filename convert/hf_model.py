"""Open a Hugging Face model's files, whichever way transformers happened to save them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint import dcp
from olmo_hybrid.checkpoint.dcp_sink import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.documents import read_object
from olmo_hybrid.checkpoint.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.folders import LocalFolder
from olmo_hybrid.checkpoint.places import Location
from olmo_hybrid.checkpoint.safetensors_files import SHARD_INDEX, SINGLE, read_model_files
from olmo_hybrid.checkpoint.source import CONFIG
from olmo_hybrid.checkpoint.tensors import Shape, StoredTensor, splice

from .families import family_named
from .family import Family
from .model_files import (
    ADAPTER,
    CARD,
    LICENCE_PATTERNS,
    MODEL_PATTERNS,
    RECEIPT,
    TOKENIZER_FILES,
    matches,
    model_files,
)
from .values import OBJECT

# Names that `save_pretrained` writes, and the released ones that loading turns them into.
_RENAMED = (
    (re.compile(r"^model\.language_model\."), "model."),
    (re.compile(r"\.attention_layer_norm\."), ".input_layernorm."),
    (re.compile(r"\.feedforward_layer_norm\."), ".post_attention_layernorm."),
)


@dataclass(frozen=True)
class HfModel:
    folder: LocalFolder
    config: dict[str, Any]
    family: Family
    wrapper: dict[str, Any] | None = None
    """The whole config of a multimodal model, of which `config` is the text part."""

    @property
    def has_tokenizer(self) -> bool:
        return any(matches(file, TOKENIZER_FILES) for file in model_files(self.folder))

    def tensors(self) -> dict[str, StoredTensor]:
        """By the released names, but still fused or cut as they are stored."""
        if not (self.folder.has(SINGLE) or self.folder.has(SHARD_INDEX)):
            raise Refusal(
                f"{self.folder} has no {SINGLE} or {SHARD_INDEX}. Save the model as safetensors."
            )
        tensors: dict[str, StoredTensor] = {}
        for stored, tensor in read_model_files(self.folder).items():
            name = stored
            for pattern, replacement in _RENAMED:
                name = pattern.sub(replacement, name)
            if name in tensors:
                raise Refusal(f"{self.folder} holds {name} under two names. Keep one.")
            # Older Llama files store this buffer, which transformers ignores.
            if not (
                name.endswith(".rotary_emb.inv_freq") or name.startswith(self.family.unused_tensors)
            ):
                tensors[name] = tensor
        return tensors


def layer_of(name: str) -> int | None:
    found = re.search(r"\b(?:layers|blocks)\.([0-9]{1,9})\b", name)
    return int(found[1]) if found else None


def open_hf_folder(location: Location, revision: str | None) -> LocalFolder:
    # Every supported model has a namespace, so a bare name is a path, perhaps mistyped.
    place = location if "/" in str(location) or not is_hub_id(location) else Path(location)
    folder = local_or_hub(
        place, [*MODEL_PATTERNS, *LICENCE_PATTERNS, ADAPTER, CARD, RECEIPT], revision
    )
    if folder.has(dcp.INDEX) or (folder / WEIGHTS_FOLDER).has(dcp.INDEX):
        raise Refusal(
            f"{folder} is an OLMo-core checkpoint, where a Hugging Face model should be. "
            f"Check the order of the arguments, or run: olmo-hybrid convert {folder} OUT"
        )
    if not folder.has(CONFIG):
        raise Refusal(f"{folder} has no {CONFIG}. Pass the folder of a Hugging Face model.")
    return folder


def read_hf_model(folder: LocalFolder) -> HfModel:
    config = read_object(folder, CONFIG)
    # Each would have transformers load other files or code than those that we read.
    for key in ("quantization_config", "transformers_weights", "configuration_files"):
        if config.get(key):
            raise Refusal(f"{folder}/{CONFIG} sets {key}. Use the plain, unquantised model.")
    if folder.has(ADAPTER):
        raise Refusal(f"{folder} holds an adapter. Merge it into the model, or move it away.")
    family = family_named(config.get("model_type"))
    if config["model_type"] == family.wrapper_type:
        text = family.view(config).get("text_config", OBJECT)
        return HfModel(folder, text | {"model_type": family.model_type}, family, config)
    return HfModel(folder, config, family)


def released_layout(
    tensors: dict[str, StoredTensor], shapes: dict[str, Shape]
) -> dict[str, StoredTensor]:
    """Recut fused convolutions and experts, and convolutions in equal thirds, to `shapes`."""
    result = dict(tensors)
    for fused, names in fused_groups(shapes).items():
        stored = [fused] if fused in tensors else [name for name in names if name in tensors]
        parts = [tensors[name] for name in stored]
        if (
            sum(math.prod(part.shape) for part in parts)
            != sum(math.prod(shapes[name]) for name in names)
            or any(
                part.shape[-1:] != shapes[names[0]][-1:] or part.dtype != parts[0].dtype
                for part in parts
            )
            or (fused not in tensors and ".experts." in fused)
        ):
            continue
        for name in stored:
            del result[name]
        skip = 0
        for name in names:
            result[name] = splice(name, shapes[name], parts, skip)
            skip += math.prod(shapes[name])
    return result


def fused_groups(shapes: dict[str, Shape]) -> dict[str, list[str]]:
    """The parameters that transformers fuses on loading, each with its tensors end to end."""
    groups: dict[str, list[tuple[tuple[int, int], str]]] = {}
    for name in shapes:
        if found := re.fullmatch(r"(.*\.)([qkv])_(conv1d\.weight)", name):
            groups.setdefault(found[1] + found[3], []).append(((0, "qkv".index(found[2])), name))
        elif found := re.fullmatch(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight", name):
            fused = found[1] + ("down_proj" if found[3] == "down" else "gate_up_proj")
            groups.setdefault(fused, []).append(((int(found[2]), int(found[3] == "up")), name))
    return {fused: [name for _, name in sorted(members)] for fused, members in groups.items()}
