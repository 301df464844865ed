"""Open a Hugging Face model's files, whichever way transformers happened to save them."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats import dcp
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.formats.safetensors_files import (
    SAFETENSORS_FILE,
    TORCH_FILE,
    TORCH_SHARD_INDEX,
    read_model_files,
    weight_files,
    weight_listing,
)
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES, read_object
from olmo_hybrid.checkpoint.storage.downloads import Snapshot, is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.custom_code import Files, Upstream, digest
from olmo_hybrid.convert.families import family_named, is_known_type
from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import HfConfig
from olmo_hybrid.convert.hf.files import (
    ADAPTER,
    CARD,
    GENERATION,
    LICENSE_PATTERNS,
    RECEIPT,
    SAFETENSORS_PATTERNS,
    TOKENIZER_FILES,
    matches,
    model_files,
)
from olmo_hybrid.convert.hf.layouts import (
    lone_adapter_error,
    refuse_mlx_quantization,
    refuse_other_layouts,
)
from olmo_hybrid.convert.settings.values import OBJECT

_SET_BY_WRAPPER = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
_SMALL_FILES = [CONFIG, GENERATION, ADAPTER, CARD, RECEIPT, "*.py", *TOKENIZER_FILES]
# A model saved without its head lacks "model." in its names, and transformers adds that back.
_WITHOUT_PREFIX = {r"^(embed_tokens|embed_norm|layers|norm)\.": r"model.\1."}


@dataclass(frozen=True)
class HfFolder:
    """The folder and config of a Hugging Face model of any type."""

    folder: LocalFolder
    config: dict[str, Any]

    @property
    def has_tokenizer(self) -> bool:
        return any(matches(file, TOKENIZER_FILES) for file in model_files(self.folder))

    @property
    def length(self) -> Any:
        """Its `max_position_embeddings`, which has not been validated."""
        return self.config.get("max_position_embeddings")

    @property
    def has_foreign_code(self) -> bool:
        """Whether its config names modeling code that is neither ours nor OLMo-core's."""
        return bool(self.config.get("auto_map"))


@dataclass(frozen=True)
class HfModel(HfFolder):
    """A Hugging Face model of a family that the converter knows."""

    family: Family
    wrapper: dict[str, Any] | None = None
    """The whole config of a multimodal model, of which `config` is the text part."""

    @property
    def length(self) -> Any:
        return (self.family.defaults | self.config)["max_position_embeddings"]

    @property
    def is_upstream(self) -> bool:
        """Whether the config's `auto_map` names OLMo-core's own modeling code."""
        return isinstance(self.family.bundle, Upstream)

    def read_code(self) -> tuple[Files, dict[str, bool]]:
        """Compare the folder's code with the known version that it is closest to.

        Files from two releases do not make a known version together.

        Returns:
            The folder's copy of each file in that version, and whether each copy is unchanged.
        """
        code: Files = {}
        comparisons = []
        for version in self.family.bundle.known_versions if self.family.bundle else [{}]:
            for file in version.keys() - code.keys():
                code[file] = self._read_file(file)
            comparisons.append({file: digest(code[file]) == version[file] for file in version})

        def closeness(is_unchanged: dict[str, bool]) -> tuple[bool, int]:
            return all(is_unchanged.values()), sum(is_unchanged.values())

        closest = max(comparisons, key=closeness)
        return {file: code[file] for file in closest}, closest

    @property
    def known_code(self) -> dict[str, bool]:
        """For each code file that the model should have, whether it is as it was released."""
        _, is_unchanged = self.read_code()
        return is_unchanged

    @property
    def known_auto_map(self) -> dict[str, str] | None:
        """The `auto_map` that the config should have."""
        return self.family.bundle.auto_map if self.family.bundle else None

    @property
    def has_foreign_code(self) -> bool:
        auto_map = self.config.get("auto_map")
        if not auto_map:
            return False
        return auto_map != self.known_auto_map or not all(self.known_code.values())

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the stored tensors. See `stored_tensors`."""
        return stored_tensors(self.folder, self.family)

    def _read_file(self, file: str) -> bytes:
        return self.folder.read_whole(file, MAX_BYTES) if self.folder.has(file) else b""


def stored_tensors(
    folder: Folder, family: Family, *, fix_names: bool = False
) -> dict[str, StoredTensor]:
    """Return a model's tensors under their released names, but fused or split as they are stored.

    Args:
        folder: The model's folder.
        family: The model's family.
        fix_names: Whether to also correct known wrong names, which transformers does not do.
    """
    if weight_listing(folder) is None:
        raise Refusal(
            "not_found",
            f"{folder} has no {SAFETENSORS_FILE} or {TORCH_FILE}, in one file or in shards.",
            "Save the model with save_pretrained.",
        )
    stored = read_model_files(folder)
    refuse_other_layouts(folder, stored)
    renames = _WITHOUT_PREFIX | family.loading.renamed
    if fix_names:
        renames |= family.loading.misnamed

    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if name in tensors:
            raise Refusal("tensor_mismatch", f"{folder} holds {name} under two names.", "Keep one.")
        # Older Llama files store this buffer, which transformers ignores.
        if name.endswith(".rotary_emb.inv_freq") or name.startswith(family.loading.unused_tensors):
            continue
        tensors[name] = tensor
    return tensors


def layer_of(name: str) -> int | None:
    """Return the layer index in a native or Hugging Face tensor name, if it has one."""
    match = re.search(r"\b(?:layers|blocks)\.([0-9]{1,9})\b", name)
    return int(match[1]) if match else None


def download_weights(folder: Snapshot) -> None:
    """Fetch the weights that transformers would load: safetensors, or else .bin files."""
    folder.source.download(SAFETENSORS_PATTERNS)
    if weight_listing(folder) is None:
        folder.source.download([TORCH_FILE, TORCH_SHARD_INDEX])
    # An index may give its shards any names.
    missing = [glob.escape(file) for file in weight_files(folder) if not folder.has(file)]
    if missing:
        folder.source.download(missing)


def open_without_weights(location: Location, revision: str | None) -> LocalFolder:
    """Return a model's folder. Of a Hub model, only the small files are downloaded."""
    # Every supported model has a namespace, so a bare name is a path, perhaps mistyped.
    if is_hub_id(location) and "/" not in str(location):
        location = Path(location)
    folder = local_or_hub(location, [*_SMALL_FILES, *LICENSE_PATTERNS], revision)
    if holds_native_weights(folder):
        raise Refusal(
            "wrong_model_format",
            f"{folder} is an OLMo-core checkpoint, where a Hugging Face model should be.",
            f"Check the order of the arguments, or run: olmo-hybrid convert {folder} OUT",
        )
    if folder.has(CONFIG):
        return folder
    if folder.has(ADAPTER):
        raise lone_adapter_error(folder)
    raise Refusal(
        "not_found", f"{folder} has no {CONFIG}.", "Pass the folder of a Hugging Face model."
    )


def holds_native_weights(folder: Folder) -> bool:
    """Return whether a folder is an OLMo-core step, or a step's `model_and_optim`."""
    return (folder / WEIGHTS_FOLDER).has(dcp.INDEX) or folder.has(dcp.INDEX)


def read_any_model(folder: LocalFolder) -> HfFolder:
    """Read a model's config. Refuse a model that is quantized or has an adapter.

    The result is an `HfModel` if the type is known. A model of another type must have its own code.
    """
    config = read_object(folder, CONFIG)
    refuse_mlx_quantization(folder, config)
    # With any of these, transformers would load other files or code than we read.
    for key in ("quantization_config", "transformers_weights", "configuration_files"):
        if config.get(key):
            raise Refusal(
                "unsupported_model",
                f"{folder}/{CONFIG} sets {key}.",
                "Use the plain, unquantized model.",
            )
    if folder.has(ADAPTER):
        raise Refusal(
            "unmerged_adapter",
            f"{folder} holds a LoRA or other adapter.",
            "Merge it into the model, or move it away.",
        )
    if config.get("auto_map") and not is_known_type(config.get("model_type")):
        return HfFolder(folder, config)
    text_config, family, wrapper = text_model(config)
    return HfModel(folder, text_config, family, wrapper)


def text_model(config: dict[str, Any]) -> tuple[dict[str, Any], Family, dict[str, Any] | None]:
    """Return the language model's config, its family, and any multimodal config that wraps it."""
    family = family_named(config.get("model_type")).variant_for(config.get("auto_map"))
    if config["model_type"] != family.loading.wrapper_type:
        return config, family, None
    text_config = HfConfig(config, family.defaults).get("text_config", OBJECT)
    overrides = {key: config[key] for key in _SET_BY_WRAPPER if config.get(key) is not None}
    return text_config | overrides | {"model_type": family.model_type}, family, config
