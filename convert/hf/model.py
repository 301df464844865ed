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
    SINGLE,
    TORCH_SHARD_INDEX,
    TORCH_SINGLE,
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
from olmo_hybrid.convert.custom_code import Upstream, digest
from olmo_hybrid.convert.families import family_named, is_known_type
from olmo_hybrid.convert.families.family import Family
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
    """A model of any type."""

    folder: LocalFolder
    config: dict[str, Any]

    @property
    def has_tokenizer(self) -> bool:
        return any(matches(file, TOKENIZER_FILES) for file in model_files(self.folder))

    @property
    def length(self) -> Any:
        return self.config.get("max_position_embeddings")

    @property
    def has_foreign_code(self) -> bool:
        """Whether its config names modeling code that is neither ours nor OLMo-core's."""
        return bool(self.config.get("auto_map"))


@dataclass(frozen=True)
class HfModel(HfFolder):
    """A model of one of the families."""

    family: Family
    wrapper: dict[str, Any] | None = None
    """The whole config of a multimodal model, of which `config` is the text part."""

    @property
    def length(self) -> Any:
        return (self.family.defaults | self.config)["max_position_embeddings"]

    @property
    def upstream(self) -> Upstream | None:
        """OLMo-core's code, if that is what the config names."""
        upstream = self.family.bundle and self.family.bundle.upstream
        return upstream if upstream and self.config.get("auto_map") == upstream.auto_map else None

    @property
    def known_code(self) -> dict[str, bool]:
        """The modeling files that it should have, each with whether it is as it was released."""

        def read(file: str) -> bytes:
            return self.folder.read_whole(file, MAX_BYTES) if self.folder.has(file) else b""

        if self.upstream:
            return {f: digest(read(f)) == digest(code) for f, code in self.upstream.files.items()}
        bundle = self.family.bundle
        return {bundle.file: bundle.is_ours(read(bundle.file))} if bundle else {}

    @property
    def known_auto_map(self) -> dict[str, str] | None:
        code = self.upstream or self.family.bundle
        return code.auto_map if code else None

    @property
    def has_foreign_code(self) -> bool:
        is_known = self.config.get("auto_map") == self.known_auto_map
        return super().has_foreign_code and not (is_known and all(self.known_code.values()))

    def tensors(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.folder, self.family)


def stored_tensors(
    folder: Folder, family: Family, *, mended: bool = False
) -> dict[str, StoredTensor]:
    """By the released names, but still fused or cut as they are stored.

    With `mended`, known wrong names are put right, though transformers would not.
    """
    if weight_listing(folder) is None:
        raise Refusal(
            "not_found",
            f"{folder} has no {SINGLE} or {TORCH_SINGLE}, whole or in shards with an index.",
            "Save the model with save_pretrained.",
        )
    stored = read_model_files(folder)
    refuse_other_layouts(folder, stored)
    tensors: dict[str, StoredTensor] = {}
    renamed = _WITHOUT_PREFIX | family.renamed | (family.misnamed if mended else {})
    for name, tensor in stored.items():
        for pattern, replacement in renamed.items():
            name = re.sub(pattern, replacement, name)
        if name in tensors:
            raise Refusal("tensor_mismatch", f"{folder} holds {name} under two names.", "Keep one.")
        # Older Llama files store this buffer, which transformers ignores.
        if not (name.endswith(".rotary_emb.inv_freq") or name.startswith(family.unused_tensors)):
            tensors[name] = tensor
    return tensors


def layer_of(name: str) -> int | None:
    found = re.search(r"\b(?:layers|blocks)\.([0-9]{1,9})\b", name)
    return int(found[1]) if found else None


def open_hf_folder(location: Location, revision: str | None) -> LocalFolder:
    """Return a model's folder. A Hub model is downloaded, unless its type is not supported."""
    folder = open_without_weights(location, revision)
    if isinstance(folder, Snapshot):
        _read_model_type(folder, read_object(folder, CONFIG))
        download_weights(folder)
    return folder


def download_weights(folder: Snapshot) -> None:
    """Fetch the weights that transformers would load: safetensors, or else .bin files."""
    folder.source.download(SAFETENSORS_PATTERNS)
    if weight_listing(folder) is None:
        folder.source.download([TORCH_SINGLE, TORCH_SHARD_INDEX])
    # An index may give its shards any names.
    missing = [glob.escape(file) for file in weight_files(folder) if not folder.has(file)]
    if missing:
        folder.source.download(missing)


def open_without_weights(location: Location, revision: str | None) -> LocalFolder:
    """Return a model's folder. Of a Hub model, only the small files are downloaded."""
    # Every supported model has a namespace, so a bare name is a path, perhaps mistyped.
    place = location if "/" in str(location) or not is_hub_id(location) else Path(location)
    folder = local_or_hub(place, [*_SMALL_FILES, *LICENSE_PATTERNS], revision)
    if holds_native_weights(folder):
        raise Refusal(
            "wrong_model_format",
            f"{folder} is an OLMo-core checkpoint, where a Hugging Face model should be.",
            f"Check the order of the arguments, or run: olmo-hybrid convert {folder} OUT",
        )
    if folder.has(ADAPTER) and not folder.has(CONFIG):
        raise lone_adapter_error(folder)
    if not folder.has(CONFIG):
        raise Refusal(
            "not_found", f"{folder} has no {CONFIG}.", "Pass the folder of a Hugging Face model."
        )
    return folder


def holds_native_weights(folder: Folder) -> bool:
    """Return whether a folder is an OLMo-core step, or a step's `model_and_optim`."""
    return (folder / WEIGHTS_FOLDER).has(dcp.INDEX) or folder.has(dcp.INDEX)


def read_hf_model(folder: LocalFolder) -> HfModel:
    model = read_any_model(folder)
    return model if isinstance(model, HfModel) else HfModel(folder, *text_model(model.config))


def read_any_model(folder: LocalFolder) -> HfFolder:
    """One of no family must bring its own code."""
    config = read_object(folder, CONFIG)
    refuse_mlx_quantization(folder, config)
    # Each would have transformers load other files or code than those that we read.
    for key in ("quantization_config", "transformers_weights", "configuration_files"):
        if config.get(key):
            raise Refusal(
                "unsupported_model",
                f"{folder}/{CONFIG} sets {key}.",
                "Use the plain, unquantised model.",
            )
    if folder.has(ADAPTER):
        raise Refusal(
            "unmerged_adapter",
            f"{folder} holds a LoRA or other adapter.",
            "Merge it into the model, or move it away.",
        )
    return _read_model_type(folder, config)


def _read_model_type(folder: LocalFolder, config: dict[str, Any]) -> HfFolder:
    if config.get("auto_map") and not is_known_type(config.get("model_type")):
        return HfFolder(folder, config)
    return HfModel(folder, *text_model(config))


def text_model(config: dict[str, Any]) -> tuple[dict[str, Any], Family, dict[str, Any] | None]:
    """The language model's config, its family, and the multimodal config that holds it, if any."""
    family = family_named(config.get("model_type"))
    if config["model_type"] != family.wrapper_type:
        return config, family, None
    text = family.view(config).get("text_config", OBJECT)
    outer = {key: config[key] for key in _SET_BY_WRAPPER if config.get(key) is not None}
    return text | outer | {"model_type": family.model_type}, family, config
