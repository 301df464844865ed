"""The model card. Only the part between its markers is ours; the rest is the user's."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import quote

from olmo_hybrid.checkpoint.formats.safetensors_files import read_model_files
from olmo_hybrid.convert.hf.files import CARD
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.metadata.export_metadata import read_export_metadata
from olmo_hybrid.hub.card_metadata import Value, decode_card, newline_of
from olmo_hybrid.hub.release import PLACEHOLDER, Release
from olmo_hybrid.parity.report.report import noise_in_words

BEGIN, END = "<!-- olmo-hybrid: begin -->", "<!-- olmo-hybrid: end -->"

_UNVERIFIED = (
    "**Not verified.** These files were pushed with `--no-verify`: nothing shows that they "
    "compute what their source checkpoint does."
)
_FRONT_MATTER: dict[str, Value] = {
    "library_name": "transformers",
    "pipeline_tag": "text-generation",
    "tags": ["olmo-core"],
}
_WITHOUT_KERNELS = [
    'if device == "cpu":  # transformers uses these GPU kernels wherever they are installed.',
    '    sys.modules["fla"] = sys.modules["causal_conv1d"] = None',
]


@dataclass(frozen=True)
class Card:
    """Of one branch."""

    repo_id: str
    branch: str
    release: Release

    def of_model(
        self, model: HfFolder, receipt: dict[str, Any] | None, existing: str | None
    ) -> str:
        """`receipt` is None for an unverified push, and `existing` is the card so far, if any."""
        if existing is not None and self.release.template is None:
            warning = f"\n\n{BEGIN}\n{_UNVERIFIED}\n{END}\n".replace("\n", newline_of(existing))
            if _find_section(existing) is None or existing.endswith(warning):
                # A user's own card gains only the warning, and loses it again at a verified push.
                own = existing.removesuffix(warning)
                return self.release.labelled(own if receipt else own + warning, {})
        usage = _usage(model.config, model.folder.has("tokenizer.json"), self.repo_id, self.branch)
        told = read_export_metadata(model.folder)
        return self._around(
            [_description(model, receipt), usage, _parity(receipt)],
            existing,
            receipt["source"].get("step") if receipt else None,
            told.origin.card if told and told.origin else {},
        )

    def of_steps(
        self,
        steps: list[str],
        shown: str,
        config: dict[str, Any],
        has_tokenizer: bool,
        existing: str | None,
    ) -> str:
        """For a branch without a model. The config and tokenizer are those of the step `shown`."""
        if existing is not None and self.release.template is None and not _find_section(existing):
            return self.release.labelled(existing, {})
        links = (
            f"- [{_text(name)}](/{self.repo_id}/tree/{quote(name, safe='')})" for name in steps
        )
        parts = [
            "This branch holds no weights. Each step of the run is on a branch of its own, "
            "whose card has its parity results.",
            _usage(config, has_tokenizer, self.repo_id, shown),
            "\n".join(["## Steps", "", *links]),
        ]
        return self._around(parts, existing, None, {})

    def without_model(self) -> str:
        """Return a new card with an empty section: all that is known before a conversion."""
        return self._around([], None, 0, {})

    def _around(
        self, parts: list[str], existing: str | None, step: object, licence: dict[str, str]
    ) -> str:
        """Our section, in the template, or in the card so far, or under a title."""
        defaults: dict[str, Value] = {}
        if existing is None or self.release.template is not None:
            values = {
                "repo_id": self.repo_id,
                "name": self.repo_id.rpartition("/")[2],
                "branch": self.branch,
                "step": "" if step is None else _text(step),
                "section": BEGIN + END,
            }
            # Other braces stay, since cards quote BibTeX and chat templates.
            existing = PLACEHOLDER.sub(
                lambda found: values.get(found[1], found[0]),
                self.release.template or f"# {_text(values['name'])}",
            )
            defaults = _FRONT_MATTER | {key: str(value) for key, value in licence.items()}
        newline = newline_of(existing)
        section = "\n\n".join([BEGIN, *parts, END]).replace("\n", newline)
        if found := _find_section(existing):
            card = existing[: found.start] + section + existing[found.stop :]
        else:
            card = existing.rstrip() + newline * 2 + section + newline
        return self.release.labelled(card, defaults)


def rewritten(card: bytes | None, change: Callable[[str | None], str]) -> bytes:
    """A card that does not change keeps its bytes, line endings included."""
    text = None if card is None else decode_card(card, CARD)
    updated = change(text)
    return card if card is not None and updated == text else updated.encode()


def _find_section(card: str) -> slice | None:
    """Return where our first section is, with its markers. A marker without a partner is text."""
    first_begin = card.find(BEGIN)
    if first_begin < 0:
        return None
    end = card.find(END, first_begin)
    if end < 0:
        return None
    return slice(card.rfind(BEGIN, 0, end), end + len(END))


def _description(model: HfFolder, receipt: dict[str, Any] | None) -> str:
    source = receipt["source"] if receipt else {}
    step = source.get("step")
    rows = {"Architecture": _text(model.config.get("model_type"))}
    if isinstance(model, HfModel) and not model.has_foreign_code:
        arch, tensors = model.family.read(model.config), model.tensors().values()
        size = f"{len(arch.layers)} layers of width {arch.hidden_size}"
        rows["Architecture"] = f"`{model.family.model_type}`, {size}"
        rows |= {group.capitalize(): text for group, text in arch.describe_layers().items()}
    else:
        tensors = read_model_files(model.folder).values()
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
    paragraphs = [_provenance(source), table]
    if source.get("ingredients"):
        paragraphs.append(_ingredients(source["ingredients"]))
    return "\n\n".join(paragraphs)


def _provenance(source: dict[str, Any]) -> str:
    """Say which parts of the model did not come from the checkpoint's own config."""
    sentences = ["Converted from an OLMo-core checkpoint with olmo-hybrid."]
    if source.get("preset"):
        sentences.append(
            "Its config gave no architecture, so that was borrowed from the preset "
            f"{_text(_last_part(source['preset']))}, which the run was built from."
        )
    elif source.get("borrowed"):
        sentences.append(
            "Its config gave no architecture, so that was borrowed from its base model."
        )
    if source.get("base_chat_template"):
        sentences.append(
            "The chat template is the base model's, and may differ from the one that this model "
            "was fine-tuned with."
        )
    return " ".join(sentences)


def _last_part(path: str) -> str:
    """Drop the parent folders, whose names may be private."""
    return PureWindowsPath(path).name  # It splits at both kinds of slash.


def _ingredients(ingredients: list[dict[str, Any]]) -> str:
    rows = (f"| {_text(_last_part(item['name']))} | {item['weight']:.4g} |" for item in ingredients)
    head = "Its weights are the mean of these checkpoints.\n\n| Ingredient | Share |\n|---|---|"
    return "\n".join([head, *rows])


def _usage(config: dict[str, Any], has_tokenizer: bool, repo_id: str, branch: str) -> str:
    where = json.dumps(repo_id) + ("" if branch == "main" else f", revision={json.dumps(branch)}")
    where += ", trust_remote_code=True" if config.get("auto_map") else ""
    has_kernels = any(key.startswith("linear_") for key in config)
    lines = [
        *["import sys"] * has_kernels,
        "import torch",
        "",
        'device = "cuda" if torch.cuda.is_available() else "cpu"',
        *_WITHOUT_KERNELS * has_kernels,
        "",
        "from transformers import AutoModelForCausalLM" + ", AutoTokenizer" * has_tokenizer,
        "",
        f"model = AutoModelForCausalLM.from_pretrained({where}).to(device)",
    ]
    if has_tokenizer:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained({where})",
            'inputs = tokenizer("Language models are", return_tensors="pt").to(device)',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))",
        ]
    else:
        lines.append(
            "print(model.generate(torch.tensor([[0, 1, 2]]).to(device), max_new_tokens=20))"
        )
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
    return re.sub(r"[^\w .+/-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", str(value))
