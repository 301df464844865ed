"""The part of the model card that says how to use the model, and where it runs."""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.registry import family_named
from olmo_hybrid.convert.families.runtime_status import (
    STATUS_HEADER,
    needed_transformers,
    runtime_statuses,
)
from olmo_hybrid.convert.hf.files import read_optional_object
from olmo_hybrid.convert.hf.model import HfFolder, HfModel
from olmo_hybrid.convert.metadata.chat_templates import read_templates
from olmo_hybrid.convert.metadata.source_tokenizer import TEMPLATE
from olmo_hybrid.hub.markdown import python_block, table
from olmo_hybrid.hub.run.branches import MAIN
from olmo_hybrid.parity.report.receipt import Receipt
from olmo_hybrid.parity.results import GENERATE

# transformers chooses these models' kernels on import, and has no option to turn them off.
_ALWAYS_USE_GPU_KERNELS = ("olmo_hybrid", "olmo_hybrid_custom", "qwen3_5_text")
_KERNELS_NOTE = (
    "On a GPU, install flash-linear-attention for speed. On a CPU, first run "
    "`pip uninstall flash-linear-attention fla-core causal-conv1d`, or use an environment without "
    "them: transformers calls their GPU kernels wherever they are installed, and then fails."
)
_RUNTIMES_NOTE = (
    "This table is about models with this architecture and these settings. `correct` means that "
    "small test models gave the right outputs. `wrong` means that the model loads without an "
    "error and gives wrong outputs. `not tested` means that no limit is known."
)
_CHAT_EXAMPLE = (
    'messages = [{"role": "user", "content": "What is a language model?"}]',
    "inputs = tokenizer.apply_chat_template(",
    '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"',
    ").to(device)",
    "output = model.generate(**inputs, max_new_tokens=50)",
    "print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))",
)


@dataclass(frozen=True)
class ModelUsage:
    """What the card's instructions depend on."""

    has_own_code: bool = False
    has_tokenizer: bool = False
    has_chat_template: bool = False
    generates: bool = True
    """Whether `generate` is known to work."""
    family_config: dict[str, Any] | None = None
    """The config as the model's family writes it. None for code that is not known."""


def usage_of(model: HfFolder, receipt: Receipt | None) -> ModelUsage:
    """Return how a local model is used."""
    family_config = None
    if isinstance(model, HfModel) and not model.has_foreign_code:
        family_config = _family_config(model.family, model.config)

    generates = True
    if model.has_foreign_code:
        # A port is only known to generate once parity has seen it do so.
        uses = receipt.uses if receipt else []
        generates = any(use.name == GENERATE and use.status == "passed" for use in uses)

    tokenizer_config = read_optional_object(model.folder, "tokenizer_config.json")
    templates = read_templates(model.folder, tokenizer_config.get("chat_template"))
    return ModelUsage(
        has_own_code=bool(model.config.get("auto_map")),
        has_tokenizer=model.folder.has("tokenizer.json"),
        has_chat_template="default" in templates,
        generates=generates,
        family_config=family_config,
    )


def usage_of_export(config: dict[str, Any], files: Container[str]) -> ModelUsage:
    """Return how a model that `convert` wrote is used, from its config and its files' names."""
    return ModelUsage(
        has_own_code=bool(config.get("auto_map")),
        has_tokenizer="tokenizer.json" in files,
        has_chat_template=TEMPLATE in files,
        family_config=_family_config(family_named(config.get("model_type")), config),
    )


def instructions(usage: ModelUsage, repo_id: str, branch: str) -> str:
    """Return what the model needs, examples that run it, and the table of runtimes."""
    config = usage.family_config
    parts = ["## Use"]
    if config:
        parts.append(f"This model needs transformers {needed_transformers(config)} or later.")
    if usage.has_own_code:
        parts.append("Its modeling code is in this repo, so it needs `trust_remote_code=True`.")
    if config and config["model_type"] in _ALWAYS_USE_GPU_KERNELS:
        parts.append(_KERNELS_NOTE)
    parts.append(_first_example(usage, repo_id, branch))
    if usage.has_tokenizer and usage.has_chat_template and usage.generates:
        parts.append("If the model was trained to chat, use the tokenizer's template:")
        parts.append(python_block(_CHAT_EXAMPLE))
    if config:
        rows = [status.cells for status in runtime_statuses(config)]
        parts += ["## Where it runs", _RUNTIMES_NOTE, table(STATUS_HEADER, rows)]
    return "\n\n".join(parts)


def branches_example(repo_id: str) -> str:
    """Return an example that prints the names of a repo's branches."""
    lines = [
        "from huggingface_hub import list_repo_refs",
        "",
        f"print([branch.name for branch in list_repo_refs({json.dumps(repo_id)}).branches])",
    ]
    return python_block(lines)


def _family_config(family: Family, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the config with every key written out, and with the code that it really names."""
    return family.write(family.read(stored)) | {"auto_map": stored.get("auto_map") or {}}


def _first_example(usage: ModelUsage, repo_id: str, branch: str) -> str:
    """Return an example that loads the model, and generates from it or else only calls it."""
    arguments = json.dumps(repo_id)
    if branch != MAIN:
        arguments += f", revision={json.dumps(branch)}"
    if usage.has_own_code:
        arguments += ", trust_remote_code=True"
    classes = "AutoModelForCausalLM"
    if usage.has_tokenizer:
        classes += ", AutoTokenizer"

    lines = [
        "import torch",
        f"from transformers import {classes}",
        "",
        'device = "cuda" if torch.cuda.is_available() else "cpu"',
        f"model = AutoModelForCausalLM.from_pretrained({arguments}).to(device)",
    ]
    if usage.has_tokenizer:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
            'inputs = tokenizer("Language models are", return_tensors="pt").to(device)',
        ]
        generate = "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"
        call = "print(model(inputs.input_ids))"
    else:
        lines.append("input_ids = torch.tensor([[0, 1, 2]]).to(device)")
        generate = "print(model.generate(input_ids, max_new_tokens=20))"
        call = "print(model(input_ids))"
    lines.append(generate if usage.generates else call)
    return python_block(lines)
