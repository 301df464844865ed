"""Record mlx-lm in float32: its forward pass, each layer on the original's input, and decoding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx  # type: ignore[import-not-found]
import mlx_lm  # type: ignore[import-not-found]
from mlx_lm.models.cache import make_prompt_cache  # type: ignore[import-not-found]
from mlx_lm.utils import load_model  # type: ignore[import-not-found]

VERSION = mlx_lm.__version__
_PARTS = {"self_attn": "attention", "linear_attn": "attention", "mlp": "feed_forward"}


def around(module: Any, wrapper: Callable[..., Any]) -> None:
    """mlx has no hooks, and looks `__call__` up on the class."""
    kind = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(kind.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": call})


class Recorder:
    def __init__(self, model: Any, original: dict[str, Any], tie: float) -> None:
        self.original, self.tie, self.outputs = original, tie, dict[str, Any]()
        self.prefix: str | None = ""
        """Of the names that outputs are kept under. None while decoding."""
        self.positions = slice(None)
        for module in (model.model.embed_tokens, model.model.norm, getattr(model, "lm_head", None)):
            if module is not None:
                module.set_dtype(mx.float32)
        around(model.model.embed_tokens, self.keeping("embeddings"))
        around(model.model.norm, self.final_norm)
        self.inputs = ["embeddings.scaled", *(f"blocks.{n}" for n in range(len(model.layers)))]
        for index, layer in enumerate(model.layers):
            around(layer, self.layer(index, layer))
            for name in _PARTS.keys() & layer.keys():
                around(layer[name], self.keeping(f"blocks.{index}.{_PARTS[name]}"))
            if f"blocks.{index}.feed_forward_moe.router" in original:
                around(layer.mlp, self.routing(f"blocks.{index}.feed_forward_moe.router"))

    def keeping(self, name: str) -> Callable[..., Any]:
        def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
            return self.keep(name, forward(*args, **kwargs))

        return call

    def keep(self, name: str, value: Any) -> Any:
        mx.eval(value)
        if self.prefix is not None:
            # A copy, since some models go on in place.
            self.outputs[self.prefix + name] = mx.array(value)
        return value

    def layer(self, index: int, layer: Any) -> Callable[..., Any]:
        def call(forward: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
            stored, name = layer.parameters(), f"blocks.{index}"
            layer.set_dtype(mx.float32)
            if index == 0:
                self.keep(self.inputs[0], hidden)
            output = self.keep(name, forward(hidden, *args, **kwargs))
            if self.prefix is not None:
                self.prefix = "isolated/"
                self.keep(name, forward(self.original[self.inputs[index]], *args, **kwargs))
                self.prefix = ""
            layer.update(stored)
            return output

        return call

    def final_norm(self, forward: Any, hidden: Any) -> Any:
        normed = self.keep("lm_head.norm", forward(hidden))
        if self.prefix is None:
            return normed
        self.outputs["isolated/lm_head.norm"] = forward(self.original[self.inputs[-1]])
        # As a second sequence, the original's input reaches the model's own head.
        return mx.concatenate([normed, self.original["lm_head.norm"]])

    def routing(self, name: str) -> Callable[..., Any]:
        """Follow the original's choice of experts. An isolated layer does so only in a tie."""
        partition = mx.argpartition

        def steered(scores: Any, kth: int, axis: int = -1) -> Any:
            given = self.original[name][:, self.positions].astype(mx.uint32)
            count, order = given.shape[-1], partition(scores, kth=kth, axis=axis)
            own = order[..., -count:] if kth < 0 else order[..., :count]
            given = given.reshape(own.shape)
            if self.prefix:
                known = self.original[f"{name}.scores"].reshape(scores.shape)
                a, b = (mx.sort(mx.take_along_axis(known, i, -1), -1) for i in (own, given))
                tied = mx.isclose(a, b, rtol=self.tie, atol=0).all(-1, keepdims=True)
                given = mx.where(tied, given, own)
            # Models take the first few, or the last few.
            return mx.concatenate([given, given], axis=-1)

        def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
            mx.argpartition = steered
            try:
                return forward(*args, **kwargs)
            finally:
                mx.argpartition = partition

        return call


def run(request: dict[str, Any], folder: Path, reached: Callable[..., None]) -> None:
    model, _ = load_model(Path(request["model"]), lazy=True)
    reached(stage="run")
    ids = mx.array([request["input_ids"]])
    recorder = Recorder(model, mx.load(str(folder / "original.safetensors")), request["tie"])
    outputs, logits = recorder.outputs, model(ids)
    outputs["logits"], outputs["isolated/logits"] = logits[:1], logits[1:]
    mx.eval(outputs)

    recorder.prefix, cache, rows = None, make_prompt_cache(model), []
    ends = range(ids.shape[1] - request["decoded"], ids.shape[1] + 1)
    for start, stop in zip([0, *ends], ends):  # noqa: B905  (Python 3.9 has no `strict`)
        recorder.positions = slice(start, stop)
        rows.append(model(ids[:, start:stop], cache=cache)[0, -1])
    outputs["decoded"] = mx.stack(rows)
    mx.save_safetensors(str(folder / "trace.safetensors"), outputs)
