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
from olmo_hybrid.hub.card_settings import PLACEHOLDER, CardSettings
from olmo_hybrid.parity.report.receipt import PackedRecord, Receipt, ReceiptSource, RuntimeResult
from olmo_hybrid.parity.report.report import SETTLED_IN_WORDS, noise_in_words
from olmo_hybrid.parity.results import GENERATE, Use

BEGIN = "<!-- olmo-hybrid: begin -->"
END = "<!-- olmo-hybrid: end -->"

_UNVERIFIED = (
    "**Not verified.** These files were pushed with `--no-verify`: nothing shows that they "
    "compute what their source checkpoint does."
)
_DEFAULT_METADATA: dict[str, Value] = {
    "library_name": "transformers",
    "pipeline_tag": "text-generation",
    "tags": ["olmo-core"],
}


@dataclass(frozen=True)
class Card:
    """Writes the card of one branch. In each method, `existing` is the card so far, if any."""

    repo_id: str
    branch: str
    settings: CardSettings

    def for_model(self, model: HfFolder, receipt: Receipt | None, existing: str | None) -> str:
        """Return the card for a branch with a model. `receipt` is None for an unverified push."""
        if existing is not None and self.settings.template is None:
            warning = f"\n\n{BEGIN}\n{_UNVERIFIED}\n{END}\n".replace("\n", newline_of(existing))
            if _find_section(existing) is None or existing.endswith(warning):
                # A user's own card gets only the warning, and loses it again at a verified push.
                card = existing.removesuffix(warning)
                if receipt is None:
                    card += warning
                return self.settings.add_metadata(card, {})

        has_tokenizer = model.folder.has("tokenizer.json")
        generates = _generates(model, receipt)
        parts = [
            _description(model, receipt),
            _usage(model.config, has_tokenizer, self.repo_id, self.branch, generates=generates),
            _parity(receipt),
        ]
        step = receipt.source.step if receipt else None
        metadata = read_export_metadata(model.folder)
        base_license = metadata.origin.card if metadata and metadata.origin else {}
        return self._with_section(parts, existing, step, base_license)

    def for_steps(
        self,
        branches: list[str],
        example_branch: str,
        config: dict[str, Any],
        has_tokenizer: bool,
        existing: str | None,
    ) -> str:
        """Return the card for a branch without a model, which lists the branches of a run's steps.

        Args:
            branches: The branches to list.
            example_branch: The branch that the usage example loads.
            config: The config.json of that branch.
            has_tokenizer: Whether that branch has a tokenizer.
            existing: The card so far.
        """
        if existing is not None and self.settings.template is None and not _find_section(existing):
            return self.settings.add_metadata(existing, {})
        lines = ["## Steps", ""]
        for name in branches:
            lines.append(f"- [{_escape(name)}](/{self.repo_id}/tree/{quote(name, safe='')})")
        parts = [
            "This branch holds no weights. Each step of the run is on a branch of its own, "
            "whose card has its parity results.",
            _usage(config, has_tokenizer, self.repo_id, example_branch, generates=True),
            "\n".join(lines),
        ]
        return self._with_section(parts, existing, step=None, base_license={})

    def without_model(self) -> str:
        """Return a new card with an empty section: all that is known before a conversion."""
        return self._with_section([], existing=None, step=0, base_license={})

    def _with_section(
        self, parts: list[str], existing: str | None, step: int | None, base_license: dict[str, str]
    ) -> str:
        """Put our section in the user's template, or in the existing card, or under a title.

        `base_license` is the license metadata of the model that the run was imported from.
        """
        defaults: dict[str, Value] = {}
        if existing is None or self.settings.template is not None:
            existing = self._filled_template(step)
            defaults = _DEFAULT_METADATA | {key: str(value) for key, value in base_license.items()}
        newline = newline_of(existing)
        section = "\n\n".join([BEGIN, *parts, END]).replace("\n", newline)
        old_section = _find_section(existing)
        if old_section:
            card = existing[: old_section.start] + section + existing[old_section.stop :]
        else:
            card = existing.rstrip() + newline * 2 + section + newline
        return self.settings.add_metadata(card, defaults)

    def _filled_template(self, step: int | None) -> str:
        """Return the user's template with its placeholders filled in, or else a plain title."""
        name = self.repo_id.rpartition("/")[2]
        values = {
            "repo_id": self.repo_id,
            "name": name,
            "branch": self.branch,
            "step": "" if step is None else _escape(step),
            "section": BEGIN + END,
        }
        template = self.settings.template or f"# {_escape(name)}"
        # Other braces stay, since cards quote BibTeX and chat templates.
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def rewrite_card(card: bytes | None, change: Callable[[str | None], str]) -> bytes:
    """Apply `change` to a card's text. If that changes nothing, the card keeps its very bytes."""
    text = None if card is None else decode_card(card, CARD)
    updated = change(text)
    if card is not None and updated == text:
        return card
    return updated.encode()


def _find_section(card: str) -> slice | None:
    """Return where our first section is, with its markers. A marker without a partner is text."""
    first_begin = card.find(BEGIN)
    if first_begin < 0:
        return None
    end = card.find(END, first_begin)
    if end < 0:
        return None
    return slice(card.rfind(BEGIN, 0, end), end + len(END))


def _description(model: HfFolder, receipt: Receipt | None) -> str:
    """Return where the model came from, and a table of its architecture and size."""
    source = receipt.source if receipt else ReceiptSource()
    rows = {"Architecture": _escape(model.config.get("model_type"))}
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
    rows["Weights"] = ", ".join(sorted({tensor.dtype.name for tensor in tensors}))
    rows["Training step"] = "not recorded" if source.step is None else _escape(source.step)

    lines = ["| | |", "|---|---|"]
    for name, value in rows.items():
        lines.append(f"| {name} | {value} |")
    paragraphs = [_provenance(source), "\n".join(lines)]
    if source.ingredients:
        paragraphs.append(_ingredients(source.ingredients))
    return "\n\n".join(paragraphs)


def _provenance(source: ReceiptSource) -> str:
    """Say which parts of the model did not come from the checkpoint's own config."""
    sentences = ["Converted from an OLMo-core checkpoint with olmo-hybrid."]
    if source.preset:
        sentences.append(
            "Its config gave no architecture, so that was borrowed from the preset "
            f"{_escape(_last_part(source.preset))}, which the run was built from."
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
    lines = [
        "Its weights are the mean of these checkpoints.",
        "",
        "| Ingredient | Share |",
        "|---|---|",
    ]
    for ingredient in ingredients:
        name = _escape(_last_part(ingredient["name"]))
        lines.append(f"| {name} | {ingredient['weight']:.4g} |")
    return "\n".join(lines)


def _generates(model: HfFolder, receipt: Receipt | None) -> bool:
    """Return whether the model is known to generate. A port is, once parity has seen it do so."""
    if not model.has_foreign_code:
        return True
    uses = receipt.uses if receipt else []
    return any(use.name == GENERATE and use.status == "passed" for use in uses)


def _usage(
    config: dict[str, Any], has_tokenizer: bool, repo_id: str, branch: str, *, generates: bool
) -> str:
    """Return an example that loads the model, and generates from it or else only calls it."""
    arguments = json.dumps(repo_id)
    if branch != "main":
        arguments += f", revision={json.dumps(branch)}"
    if config.get("auto_map"):
        arguments += ", trust_remote_code=True"
    classes = "AutoModelForCausalLM, AutoTokenizer" if has_tokenizer else "AutoModelForCausalLM"

    lines = ["import torch", "", 'device = "cuda" if torch.cuda.is_available() else "cpu"']
    has_linear_attention = any(key.startswith("linear_") for key in config)
    if has_linear_attention:
        lines = [
            "import sys",
            *lines,
            'if device == "cpu":  # transformers uses these GPU kernels wherever they are '
            "installed.",
            '    sys.modules["fla"] = sys.modules["causal_conv1d"] = None',
        ]
    lines += [
        "",
        f"from transformers import {classes}",
        "",
        f"model = AutoModelForCausalLM.from_pretrained({arguments}).to(device)",
    ]
    if has_tokenizer:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
            'inputs = tokenizer("Language models are", return_tensors="pt").to(device)',
        ]
    if not generates:
        input_ids = "inputs.input_ids" if has_tokenizer else "torch.tensor([[0, 1, 2]]).to(device)"
        lines.append(f"print(model({input_ids}))")
    elif has_tokenizer:
        lines.append("print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))")
    else:
        lines.append(
            "print(model.generate(torch.tensor([[0, 1, 2]]).to(device), max_new_tokens=20))"
        )
    return "\n".join(["## Use", "", "```python", *lines, "```"])


def _parity(receipt: Receipt | None) -> str:
    """Return what parity checked, and a table of its figures."""
    if receipt is None:
        return f"## Parity\n\n{_UNVERIFIED}"
    versions = ", ".join(
        f"{_escape(name)} {_escape(version)}" for name, version in receipt.versions.items()
    )
    sentences = [
        "Every weight equals the source's as this dtype rounds it.",
        f"Run in float32 on {receipt.length} tokens, OLMo-core and transformers agree at every "
        f"layer to a relative {receipt.tolerances['isolated_rtol']:g} when the layer is given the "
        f"original's input ({versions}).",
    ]
    if receipt.noise:
        sentences.append(noise_in_words(receipt.noise | {"name": _escape(receipt.noise["name"])}))
    else:
        sentences.append(f"In the whole forward pass they agree to {receipt.tolerances['rtol']:g}.")
    if receipt.gradients and receipt.gradients.relative is not None:
        compared = "input and weights" if receipt.gradients.weights else "input"
        sentences.append(
            f"The gradients of each layer's {compared} agree to a relative "
            f"{receipt.gradients.relative:.1e}."
        )
    if receipt.code:
        model_class = _escape(receipt.code["class"])
        files = ", ".join(_escape(file) for file in receipt.code["files"])
        sentences.append(f"The code that ran is this repo's own: {model_class}, from {files}.")
        if receipt.code.get("not_run"):
            others = ", ".join(_escape(target) for target in receipt.code["not_run"])
            sentences.append(f"Not checked, though `auto_map` names it too: {others}.")

    lines = [
        "## Parity",
        "",
        " ".join(sentences),
        "",
        "| Output | Largest difference | Relative | Isolated |",
        "|---|---|---|---|",
    ]
    for point in receipt.points:
        cells = [_escape(point.name)]
        for figure in (point.max_abs, point.relative, point.isolated_relative):
            cells.append("" if figure is None else f"{figure:.1e}")
        lines.append(f"| {' | '.join(cells)} |")
    if receipt.uses:
        lines += ["", "| Use | Result |", "|---|---|"]
        for use in receipt.uses:
            lines.append(f"| {_escape(use.name)} | {_use_verdict(use)} |")
    if receipt.packed:
        lines += ["", _packed_verdict(receipt.packed)]
    if receipt.settled:
        header = "| Settled in float64 | Relative in float32 | Relative in float64 |"
        lines += ["", SETTLED_IN_WORDS, "", header, "|---|---|---|"]
        for output in receipt.settled:
            figures = f"{output.float32_relative:.1e} | {output.float64_relative:.1e}"
            lines.append(f"| {_escape(output.label)} | {figures} |")
    if receipt.runtimes:
        lines += ["", "| Other runtime | Result |", "|---|---|"]
        for result in receipt.runtimes.values():
            runtime = f"{_escape(result.name)} {_escape(result.version)}"
            lines.append(f"| {runtime} | {_runtime_verdict(result)} |")
    return "\n".join(lines)


def _use_verdict(use: Use) -> str:
    if use.status == "passed":
        return f"the logits agree to {use.max_abs:.1e}"
    return _escape(use.status)


def _packed_verdict(packed: PackedRecord) -> str:
    """Say whether documents that share a row stay apart, and which calls that was checked with."""
    version = _escape(packed.transformers)
    if packed.passed:
        sentences = [f"Packed documents stay apart in transformers {version}."]
    else:
        where = "" if packed.first_layer is None else f" from layer {packed.first_layer}"
        causes = f" ({_escape(' and '.join(packed.causes))})" if packed.causes else ""
        sentences = [
            f"**Packed documents are not kept apart**{where}{causes}.",
            f"This is a fault in the class that transformers {version} has for this model, as it "
            "runs without GPU kernels. Train on padded rows of one document each.",
        ]
    if packed.calls:
        calls = [", ".join(_escape(argument) for argument in call) for call in packed.calls]
        sentences.append(
            "The row came from `DataCollatorWithFlattening`. With no cache and no attention mask, "
            f"the model was called with {'; and with '.join(calls)}."
        )
    return " ".join(sentences)


def _runtime_verdict(result: RuntimeResult) -> str:
    failure = result.first_failure
    if failure is None:
        return f"agrees to {result.max_abs:.1e} in {_escape(result.dtype)}"
    if failure.check == "load":
        return "**fails**: it cannot load or run this model"
    if failure.layer is None:
        return "**fails**: its outputs are wrong"
    return f"**fails**: its outputs are wrong from layer {failure.layer}"


def _escape(value: object) -> str:
    """Return a value so that it shows as plain text, whatever Markdown or HTML it holds."""
    return re.sub(r"[^\w .+/-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", str(value))
