"""The part of the model card that says what the model is and where it came from."""

from pathlib import PureWindowsPath
from typing import Any

from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.hub.markdown import escape, table
from olmo_hybrid.parity.report.receipt import Receipt, ReceiptSource


def description(model: HfFolder, receipt: Receipt | None) -> str:
    """Return where the model came from, and a table of its architecture and size."""
    source = receipt.source if receipt else ReceiptSource()
    rows = {"Architecture": escape(model.config.get("model_type"))}
    if isinstance(model, HfModel) and not model.has_foreign_code:
        architecture = model.family.read(model.config)
        tensors = model.tensors().values()
        size = f"{len(architecture.layers)} layers of hidden size {architecture.hidden_size}"
        rows["Architecture"] = f"`{model.family.model_type}`, {size}"
        for layers, text in architecture.describe_layers().items():
            rows[layers.capitalize()] = text
    else:
        tensors = read_model_files(model.folder).values()
    num_parameters = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in tensors)
    vocab_size = model.config.get("vocab_size")
    rows["Parameters"] = f"{num_parameters:,}"
    rows["Vocabulary"] = f"{vocab_size:,}" if type(vocab_size) is int else "not recorded"
    length = model.length
    rows["Context length"] = f"{length:,} tokens" if type(length) is int else "not recorded"
    rows["Weights"] = ", ".join(sorted({tensor.dtype.name for tensor in tensors}))
    rows["Training step"] = "not recorded" if source.step is None else escape(source.step)

    paragraphs = [_provenance(source), table(("", ""), rows.items())]
    if source.ingredients:
        paragraphs.append(_ingredients(source.ingredients))
    return "\n\n".join(paragraphs)


def _provenance(source: ReceiptSource) -> str:
    """Say which parts of the model did not come from the checkpoint's own config."""
    sentences = ["Converted from an OLMo-core checkpoint with olmo-hybrid."]
    if source.preset:
        sentences.append(
            "Its config gave no architecture, so that was borrowed from the preset "
            f"{escape(_last_part(source.preset))}, which the run was built from."
        )
    elif source.borrowed:
        sentences.append(
            "Its config gave no architecture, so that was borrowed from its base model."
        )
    if source.base_chat_template:
        sentences.append(
            "The chat template is the base model's, and may differ from the one that this model "
            "was fine-tuned with."
        )
    return " ".join(sentences)


def _last_part(path: str) -> str:
    """Drop the parent folders, whose names may be private."""
    return PureWindowsPath(path).name  # It splits at both kinds of slash.


def _ingredients(ingredients: list[dict[str, Any]]) -> str:
    """Return a table of the checkpoints in an average."""
    rows = []
    for ingredient in ingredients:
        rows.append((escape(_last_part(ingredient["name"])), f"{ingredient['weight']:.4g}"))
    shares = table(("Ingredient", "Share"), rows)
    return f"Its weights are the mean of these checkpoints.\n\n{shares}"
