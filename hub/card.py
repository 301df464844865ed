"""The model card. Only the part between its markers is ours; the rest is the user's."""

import json
import re
from typing import Any

from huggingface_hub.repocard_data import ModelCardData

from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.usage.told import read_told
from olmo_hybrid.parity.report.report import noise_in_words

BEGIN, END = "<!-- olmo-hybrid: begin -->", "<!-- olmo-hybrid: end -->"

_UNVERIFIED = (
    "**Not verified.** These files were pushed with `--no-verify`: nothing shows that they "
    "compute what their source checkpoint does."
)
_SECTION = re.compile(f"{re.escape(BEGIN)}.*?{re.escape(END)}", re.DOTALL)


def model_card(
    model: HfFolder, receipt: dict[str, Any] | None, repo_id: str, branch: str, existing: str | None
) -> str:
    """`receipt` is None for an unverified push, and `existing` is the card so far, if any."""
    if existing is not None and not _SECTION.search(existing):
        # A user's own card gains only the warning, and loses it again at a verified push.
        return existing if receipt else existing + _warning()
    if existing is not None and existing.endswith(_warning()):
        return existing.removesuffix(_warning()) if receipt else existing
    parts = [
        BEGIN,
        _description(model, receipt),
        _usage(model, repo_id, branch),
        _parity(receipt),
        END,
    ]
    section = "\n\n".join(parts)
    if existing is None:
        told = read_told(model.folder)
        licence: dict[str, Any] = told.origin.card if told and told.origin else {}
        front = ModelCardData(
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=["olmo-core"],
            **licence,
        )
        title = _text(repo_id.rpartition("/")[2])
        return f"---\n{front.to_yaml()}\n---\n\n# {title}\n\n{section}\n"
    return _SECTION.sub(lambda _: section, existing, count=1)


def _warning() -> str:
    return f"\n\n{BEGIN}\n{_UNVERIFIED}\n{END}\n"


def _description(model: HfFolder, receipt: dict[str, Any] | None) -> str:
    tensors = read_model_files(model.folder).values()
    step = receipt and receipt["source"].get("step")
    rows = {"Architecture": _text(model.config.get("model_type"))}
    if isinstance(model, HfModel) and not model.has_foreign_code:
        arch, tensors = model.family.read(model.config), model.tensors().values()
        size = f"{len(arch.layers)} layers of width {arch.width}"
        rows["Architecture"] = f"`{model.family.model_type}`, {size}"
        rows |= {group.capitalize(): text for group, text in arch.describe_layers().items()}
    vocab = model.config.get("vocab_size")
    rows |= {
        "Parameters": f"{sum(tensor.nbytes // tensor.dtype.itemsize for tensor in tensors):,}",
        "Vocabulary": f"{vocab:,}" if type(vocab) is int else "not recorded",
        "Weights": ", ".join(sorted({tensor.dtype.name for tensor in tensors})),
        "Training step": "not recorded" if step is None else _text(step),
    }
    table = "\n".join(
        ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    )
    borrowed = " Its config gave no architecture, so that was borrowed from its base model."
    borrowed *= bool(receipt and receipt["source"].get("borrowed"))
    return f"Converted from an OLMo-core checkpoint with olmo-hybrid.{borrowed}\n\n{table}"


def _usage(model: HfFolder, repo_id: str, branch: str) -> str:
    where = json.dumps(repo_id) + ("" if branch == "main" else f", revision={json.dumps(branch)}")
    where += ", trust_remote_code=True" if model.config.get("auto_map") else ""
    load = f"model = AutoModelForCausalLM.from_pretrained({where})"
    if model.folder.has("tokenizer.json"):
        lines = [
            "from transformers import AutoModelForCausalLM, AutoTokenizer",
            "",
            load,
            f"tokenizer = AutoTokenizer.from_pretrained({where})",
            'inputs = tokenizer("Language models are", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))",
        ]
    else:
        lines = [
            "import torch",
            "from transformers import AutoModelForCausalLM",
            "",
            load,
            "print(model.generate(torch.tensor([[0, 1, 2]]), max_new_tokens=20))",
        ]
    return "\n".join(["## Use", "", "```python", *lines, "```"])


def _parity(receipt: dict[str, Any] | None) -> str:
    if receipt is None:
        return f"## Parity\n\n{_UNVERIFIED}"
    versions = ", ".join(
        f"{_text(name)} {_text(version)}" for name, version in receipt["versions"].items()
    )
    tolerances = receipt["tolerances"]
    whole = f"In the whole forward pass they agree to {tolerances['rtol']:g}."
    if noise := receipt.get("noise"):
        whole = noise_in_words(noise | {"name": _text(noise["name"])})
    if code := receipt.get("code"):
        files = ", ".join(map(_text, code["files"]))
        whole += f" The code that ran is this repo's own: {_text(code['class'])}, from {files}."
    lines = [
        "## Parity",
        "",
        "Every weight equals the source's as this dtype rounds it. Run in float32 on "
        f"{_text(receipt['length'])} tokens, "
        "OLMo-core and transformers agree at every layer to a relative "
        f"{tolerances['isolated_rtol']:g} when the layer is given the original's input "
        f"({versions}). {whole}",
        "",
        "| Output | Largest difference | Relative | Isolated |",
        "|---|---|---|---|",
    ]
    for point in receipt["points"]:
        figures = (point[key] for key in ("max_abs", "relative", "isolated_relative"))
        cells = [
            _text(point["name"]),
            *("" if figure is None else f"{figure:.1e}" for figure in figures),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines + _runtimes(receipt.get("runtimes", {})))


def _runtimes(results: dict[str, Any]) -> list[str]:
    lines = ["", "| Other runtime | Result |", "|---|---|"] if results else []
    for result in results.values():
        failure = result["first_failure"]
        if failure is None:
            words = f"agrees to {result['max_abs']:.1e} in {_text(result['dtype'])}"
        elif failure["check"] == "load":
            words = "**fails**: it cannot load or run this model"
        else:
            where = "" if failure["layer"] is None else f" from layer {_text(failure['layer'])}"
            words = f"**fails**: its outputs are wrong{where}"
        lines.append(f"| {_text(result['name'])} {_text(result['version'])} | {words} |")
    return lines


def _text(value: object) -> str:
    """As text, whatever Markdown or HTML it holds."""
    return re.sub(r"[^\w .+-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", str(value))
