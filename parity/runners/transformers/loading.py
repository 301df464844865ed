"""Load an export with transformers' own `from_pretrained`, running no code but ours."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import transformers

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, main_dtype
from olmo_hybrid.checkpoint.storage.documents import MAX_BYTES
from olmo_hybrid.convert import custom_code
from olmo_hybrid.convert.hf.fusion import Fusion
from olmo_hybrid.convert.hf.model import HfModel, layer_of
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model, out_of_memory
from olmo_hybrid.parity.results import CheckResult, Finding
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner

# A config may name kernels on the Hub, which loading would fetch and run.
_CHOICES = {"attn_implementation": "sdpa", "experts_implementation": "eager"}


def load_export(
    export: HfModel, stored: dict[str, StoredTensor], fusion: Fusion, device: str
) -> tuple[TransformersRunner, CheckResult]:
    """With its weights memory-mapped as they are stored. Also gives what loading finds."""
    model_class, family = _model_class(export), export.family
    left_out: dict[str, Any] = {}

    def require_size(empty: Any) -> None:
        """Before any weight takes memory."""
        if (needed := empty.num_parameters()) > 2 * sum(
            math.prod(t.shape) for t in stored.values()
        ):
            raise ModelRunError(
                f"its config needs {needed:,} parameters, far more than its files hold"
            )

    with ExitStack() as stack:
        stack.enter_context(patches.upstream_on_cpu() if export.upstream else nullcontext())
        stack.enter_context(errors_blame_model("transformers cannot load it"))
        if export.wrapper:
            config = model_class.config_class.from_dict(dict(export.config))
        else:
            config = model_class.config_class.from_pretrained(export.folder.path)
        stack.enter_context(
            patches.experts_left_out(model_class, family.modules.values(), left_out)
        )
        stack.enter_context(patches.once_built(model_class, require_size))
        try:
            model, info = model_class.from_pretrained(
                export.folder.path,
                config=config,
                dtype=getattr(torch, main_dtype(stored)),
                weights_only=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                key_mapping=family.renamed if export.wrapper else None,
                **_CHOICES,
            )
        except RuntimeError as error:
            # transformers hides why it could not fuse tensors. If they fit, only memory is left.
            fit = not any(misfitting(stored, fusion))
            if fit and "automatic conversion of the weights" in str(error):
                raise out_of_memory() from None
            raise
    for buffer, exact in family.exact_buffers.items():
        path, _, name = buffer.rpartition(".")
        setattr(model.get_submodule(path), name, torch.tensor(attrgetter(exact)(model)))
    model = model.eval().requires_grad_(False)
    side = TransformersRunner(model, export, stored, fusion, left_out, device)
    unused = family.unused_tensors if export.wrapper else ()
    outcomes: CheckResult = _LoadResult(
        "load", findings=list(key_faults(_expert_faults(side, info), unused))
    )
    if export.upstream:
        outcomes.notes.append(
            "The export carries OLMo-core's modeling code. It ran here with PyTorch in place "
            "of its GPU kernels, which its users will need."
        )
    return side, outcomes


def misfitting(stored: dict[str, StoredTensor], fusion: Fusion) -> Iterator[str]:
    """The tensors that are missing or misshapen."""
    return (n for n, shape in fusion.shapes.items() if n not in stored or stored[n].shape != shape)


def key_faults(info: dict[str, Any], unused: tuple[str, ...]) -> Iterator[Finding]:
    faults = {
        "is missing, so transformers fills it at random": info["missing_keys"],
        "is not a tensor of this model, so transformers ignores it": info["unexpected_keys"],
        "has the wrong shape": [name for name, *_ in info["mismatched_keys"]],
    }
    for fault, names in faults.items():
        for name in sorted(names):
            if not name.startswith(unused):
                yield Finding("load", layer_of(name), name, f"{name} {fault}")


def _expert_faults(side: TransformersRunner, info: dict[str, Any]) -> dict[str, Any]:
    """What loading would have found of the experts that were left out of it."""
    ends = tuple(f".{m.path}.{m.experts}" for m in side.family.modules.values() if m.experts)
    owners = tuple(f"{name}." for name, _ in side.model.named_modules() if name.endswith(ends))
    wanted = side.expert_shapes
    stored = {name: t.shape for name, t in side.stored.items() if name.startswith(owners)}
    others = [name for name in info["unexpected_keys"] if not name.startswith(owners)]
    misshapen = [(name,) for name in wanted if stored.get(name, wanted[name]) != wanted[name]]
    return {
        "missing_keys": [*info["missing_keys"], *(wanted.keys() - stored.keys())],
        "unexpected_keys": [*others, *(stored.keys() - wanted.keys())],
        "mismatched_keys": [*info["mismatched_keys"], *misshapen],
    }


def _model_class(export: HfModel) -> Any:
    if upstream := export.upstream:
        # The installed copy. The files check fails unless the folder's is the same.
        module_name, _, name = upstream.auto_map["AutoModelForCausalLM"].partition(".")
        return getattr(import_module(f"{upstream.package}.{module_name}"), name)
    if (bundle := export.family.bundle) is None:
        return getattr(transformers, export.family.class_name)
    # The folder's file is run if some release wrote it. For any other, the files check fails.
    path, code = Path(custom_code.__file__).with_name(bundle.file), bundle.code
    with suppress(Refusal):
        own = export.folder.read_whole(bundle.file, MAX_BYTES)
        if bundle.is_ours(own) and custom_code.digest(own) != custom_code.digest(code):
            path, code = export.folder.path / bundle.file, own
    name = f"{custom_code.__name__}.{bundle.module}"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    # From the bytes that were judged, not from a second read of the file.
    exec(compile(code, path, "exec"), vars(module))
    return getattr(module, export.family.class_name)


class _LoadResult(CheckResult):  # TEMPORARY: pairings/export.py uses it as a list.
    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield from vars(self).get("more", [])

    def append(self, outcome: Any) -> None:
        vars(self).setdefault("more", []).append(outcome)

    def __iadd__(self, outcomes: Any) -> Any:
        for outcome in list(outcomes):
            self.append(outcome)
        return self
