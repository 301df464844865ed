"""Find a model's layers, mixers and MLPs by the names that transformers usually gives them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from olmo_hybrid.checkpoint.errors import Refusal, shorten

USUAL_NAMES = {
    "layers": ("layers", "h", "blocks", "layer"),
    "mixer": ("self_attn", "linear_attn", "attention", "attn", "self_attention", "mixer"),
    "mlp": ("mlp", "feed_forward", "ffn", "block_sparse_moe", "moe"),
    "embeddings": ("embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embeddings"),
    "norm": ("norm", "final_layernorm", "final_layer_norm", "final_norm", "norm_f", "ln_f"),
}


@dataclass(frozen=True)
class Modules:
    """The modules of a port whose outputs can be compared with the original's."""

    layers: list[tuple[str, nn.Module]]
    """The path and the module of each layer."""
    sublayers: list[dict[str, nn.Module]]
    """For each layer, its `mixer` and its `mlp`, as far as they were found."""
    embeddings: nn.Module | None
    norm: nn.Module | None


def find_modules(model: nn.Module, given: Mapping[str, list[str]]) -> Modules:
    """Find the modules of a model by their names.

    Args:
        model: The model.
        given: The user's names for some roles of `USUAL_NAMES`, which are tried first. A name is
            the end of a module's path.
    """
    modules = dict(model.named_modules())
    for role, names in given.items():
        for name in names:
            if not any(_ends_with(path, name) for path in modules):
                raise Refusal(
                    "module_not_found",
                    f"--module {role}={shorten(name)} names no module of the model.",
                    "Give the end of a path that named_modules() lists.",
                )

    # Where several modules have a fitting name, the outermost one is meant.
    paths = sorted(modules, key=lambda path: path.count("."))
    container_types = nn.ModuleList | nn.ModuleDict | nn.Sequential
    containers = [path for path in paths if isinstance(modules[path], container_types)]
    layers_path = _find_path("layers", containers, given)

    layers = []
    sublayers = []
    if layers_path is not None:
        for name, layer in modules[layers_path].named_children():
            layer_path = f"{layers_path}.{name}"
            layers.append((layer_path, layer))
            sublayers.append(_find_sublayers(layer, layer_path, given))
        paths = [path for path in paths if not path.startswith(f"{layers_path}.")]

    embeddings_path = _find_path("embeddings", paths, given)
    norm_path = _find_path("norm", paths, given)
    return Modules(
        layers,
        sublayers,
        embeddings=modules[embeddings_path] if embeddings_path else None,
        norm=modules[norm_path] if norm_path else None,
    )


def _find_sublayers(
    layer: nn.Module, layer_path: str, given: Mapping[str, list[str]]
) -> dict[str, nn.Module]:
    inside = dict(layer.named_modules(prefix=layer_path))
    del inside[layer_path]
    sublayers = {}
    for role in ("mixer", "mlp"):
        # A usual name counts only directly in the layer, since an MLP may have an `mlp` inside.
        path = _find_path(role, list(inside), given, usual_prefix=f"{layer_path}.")
        if path is not None:
            sublayers[role] = inside[path]
    return sublayers


def _find_path(
    role: str, paths: list[str], given: Mapping[str, list[str]], usual_prefix: str = ""
) -> str | None:
    """Return the first path that ends with one of the role's names."""
    usual_names = [usual_prefix + name for name in USUAL_NAMES[role]]
    for name in [*given.get(role, []), *usual_names]:
        for path in paths:
            if _ends_with(path, name):
                return path
    return None


def _ends_with(path: str, name: str) -> bool:
    return path == name or path.endswith(f".{name}")
