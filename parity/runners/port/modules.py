"""Find a model's layers, mixers and MLPs by the names that transformers usually gives them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from olmo_hybrid.checkpoint.errors import Refusal, shorten

USUAL_NAMES = {
    "layers": "layers h blocks layer",
    "mixer": "self_attn linear_attn attention attn self_attention mixer",
    "mlp": "mlp feed_forward ffn block_sparse_moe moe",
    "embeddings": "embed_tokens wte word_embeddings tok_embeddings embeddings",
    "norm": "norm final_layernorm final_layer_norm final_norm norm_f ln_f",
}


@dataclass(frozen=True)
class Modules:
    layers: list[tuple[str, nn.Module]]
    """Each with its path."""
    parts: list[dict[str, nn.Module]]
    """Of each layer, by role."""
    embeddings: nn.Module | None
    norm: nn.Module | None


def find_modules(model: nn.Module, given: Mapping[str, list[str]]) -> Modules:
    """`given` has further names for some roles. A name is the end of a module's path."""
    every = dict(model.named_modules())
    for role, names in given.items():
        for name in names:
            if not any(f".{path}".endswith(f".{name}") for path in every):
                raise Refusal(
                    "module_not_found",
                    f"--module {role}={shorten(name)} names no module of the model.",
                    "Give the end of a path that named_modules() lists.",
                )

    def first(role: str, paths: list[str], within: str = "") -> str | None:
        # A usual name counts only directly in a layer, since an MLP may have an `mlp` of its own.
        ends = [f".{name}" for name in given.get(role, [])]
        ends += [f".{within}{name}" for name in USUAL_NAMES[role].split()]
        return next((path for end in ends for path in paths if f".{path}".endswith(end)), None)

    stacks = [
        p for p, m in every.items() if isinstance(m, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    ]
    stack = first("layers", sorted(stacks, key=lambda path: path.count(".")))
    layers = [(f"{stack}.{n}", m) for n, m in every[stack].named_children()] if stack else []
    parts = []
    for path, layer in layers:
        inner = [name for name, _ in layer.named_modules(prefix=path)][1:]
        found = {role: first(role, inner, f"{path}.") for role in ("mixer", "mlp")}
        parts.append({role: every[name] for role, name in found.items() if name})
    outer = [path for path in every if not (stack and path.startswith(f"{stack}."))]
    outer.sort(key=lambda path: path.count("."))
    embeddings, norm = (every.get(first(role, outer) or "?") for role in ("embeddings", "norm"))
    return Modules(layers, parts, embeddings, norm)
