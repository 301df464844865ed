"""Record mlx-lm in float32: its forward pass, each layer on the original's input, and decoding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx  # type: ignore[import-not-found]
import mlx_lm  # type: ignore[import-not-found]
from mlx_lm.models.cache import make_prompt_cache  # type: ignore[import-not-found]
from mlx_lm.utils import load_model  # type: ignore[import-not-found]

VERSION = mlx_lm.__version__
_SUBLAYER_NAMES = {"self_attn": "attention", "linear_attn": "attention", "mlp": "feed_forward"}


def wrap_call(module: Any, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(forward, *args)` in place of a module.

    mlx has no hooks, and Python looks `__call__` up on the class, so the module gets a subclass.
    """
    module_class = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(module_class.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(module_class.__name__, (module_class,), {"__call__": call})


class Recorder:
    """Wraps a model's modules to keep their outputs, under the names that OLMo-core gives them."""

    def __init__(self, model: Any, original: dict[str, Any], tie: float) -> None:
        self.original = original
        self.tie = tie
        self.outputs: dict[str, Any] = {}
        self.prefix: str | None = ""
        """The prefix of the outputs' names. While decoding it is None, and nothing is kept."""
        self.positions = slice(None)
        for module in (model.model.embed_tokens, model.model.norm, getattr(model, "lm_head", None)):
            if module is not None:
                module.set_dtype(mx.float32)
        wrap_call(model.model.embed_tokens, self.output_wrapper("embeddings"))
        wrap_call(model.model.norm, self.final_norm)
        self.input_names = ["embeddings.scaled", *(f"blocks.{n}" for n in range(len(model.layers)))]
        for index, layer in enumerate(model.layers):
            wrap_call(layer, self.layer_wrapper(index, layer))
            for name in _SUBLAYER_NAMES.keys() & layer.keys():
                wrap_call(
                    layer[name], self.output_wrapper(f"blocks.{index}.{_SUBLAYER_NAMES[name]}")
                )
            if f"blocks.{index}.feed_forward_moe.router" in original:
                wrap_call(layer.mlp, self.router_wrapper(f"blocks.{index}.feed_forward_moe.router"))

    def output_wrapper(self, name: str) -> Callable[..., Any]:
        def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
            return self.keep(name, forward(*args, **kwargs))

        return call

    def keep(self, name: str, value: Any) -> Any:
        mx.eval(value)
        if self.prefix is not None:
            # Keep a copy, since some models then change the value in place.
            self.outputs[self.prefix + name] = mx.array(value)
        return value

    def layer_wrapper(self, index: int, layer: Any) -> Callable[..., Any]:
        """Run a layer in float32, on the model's own input and then on the original's."""

        def call(forward: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
            name = f"blocks.{index}"
            stored = layer.parameters()
            layer.set_dtype(mx.float32)
            if index == 0:
                self.keep(self.input_names[0], hidden)
            output = self.keep(name, forward(hidden, *args, **kwargs))
            if self.prefix is not None:
                self.prefix = "isolated/"
                self.keep(name, forward(self.original[self.input_names[index]], *args, **kwargs))
                self.prefix = ""
            layer.update(stored)
            return output

        return call

    def final_norm(self, forward: Any, hidden: Any) -> Any:
        normed = self.keep("lm_head.norm", forward(hidden))
        if self.prefix is None:
            return normed
        self.outputs["isolated/lm_head.norm"] = forward(self.original[self.input_names[-1]])
        # As a second sequence, the original's input reaches the model's own head.
        return mx.concatenate([normed, self.original["lm_head.norm"]])

    def router_wrapper(self, name: str) -> Callable[..., Any]:
        """Follow the original's choice of experts. An isolated layer does so only in a tie."""
        partition = mx.argpartition

        def replay_routing(scores: Any, kth: int, axis: int = -1) -> Any:
            given = self.original[name][:, self.positions].astype(mx.uint32)
            top_k = given.shape[-1]
            order = partition(scores, kth=kth, axis=axis)
            own = order[..., -top_k:] if kth < 0 else order[..., :top_k]
            given = given.reshape(own.shape)
            if self.prefix:
                known = self.original[f"{name}.scores"].reshape(scores.shape)
                own_scores = mx.sort(mx.take_along_axis(known, own, -1), -1)
                given_scores = mx.sort(mx.take_along_axis(known, given, -1), -1)
                close = mx.isclose(own_scores, given_scores, rtol=self.tie, atol=0)
                tied = close.all(-1, keepdims=True)
                given = mx.where(tied, given, own)
            # Some models take the first k of the result, and others the last k.
            return mx.concatenate([given, given], axis=-1)

        def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
            mx.argpartition = replay_routing
            try:
                return forward(*args, **kwargs)
            finally:
                mx.argpartition = partition

        return call


def run(request: dict[str, Any], folder: Path, update_status: Callable[..., None]) -> None:
    """Write `trace.safetensors` in `folder`."""
    model, _ = load_model(Path(request["model"]), lazy=True)
    update_status(stage="run")
    ids = mx.array([request["input_ids"]])
    recorder = Recorder(model, mx.load(str(folder / "original.safetensors")), request["tie"])
    logits = model(ids)
    outputs = recorder.outputs
    outputs["logits"] = logits[:1]
    outputs["isolated/logits"] = logits[1:]
    mx.eval(outputs)

    # Run the prompt with a cache, and then the last tokens one at a time.
    recorder.prefix = None
    cache = make_prompt_cache(model)
    rows = []
    start = 0
    for stop in range(ids.shape[1] - request["decoded"], ids.shape[1] + 1):
        recorder.positions = slice(start, stop)
        rows.append(model(ids[:, start:stop], cache=cache)[0, -1])
        start = stop
    outputs["decoded"] = mx.stack(rows)
    mx.save_safetensors(str(folder / "trace.safetensors"), outputs)
