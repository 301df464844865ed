"""Call a port's own `forward` and `generate`, whatever their signatures and outputs."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from olmo_hybrid.parity.failures import ModelRunError, NotSupportedError, errors_blame_model
from olmo_hybrid.parity.runners.base import DECODED_TOKENS, Batch
from olmo_hybrid.parity.runners.routing import Routing, replay_routing
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid_ref.hooks import RoutingOverride

CANNOT_RUN = "its code cannot run"
_UNUSUAL_GENERATE = "its generate does not follow transformers' arguments"
# What transformers calls the cache now, before, and in Mamba models.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# What parity and `generate` may pass to `forward`.
_USUAL_ARGUMENTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "use_cache",
    "cache_position",
    "return_dict",
    *_CACHE_NAMES,
)


@dataclass
class ExpertReplay:
    """The original's choice of experts for a batch that a port may run in several steps."""

    chosen: Sequence[Tensor | None]
    """For each layer, a tensor of (rows, tokens, experts), or None if it has no router."""
    end: int
    """The column of the batch at which the current step ends."""

    def override(self, index: int) -> RoutingOverride | None:
        """Return the override for the router of one layer."""
        layer_choice = self.chosen[index]
        if layer_choice is None:
            return None

        def replay_step(scores: Tensor, chosen: Tensor) -> Tensor:
            start = self.end - len(chosen) // len(layer_choice)
            step_choice = layer_choice[:, start : self.end].flatten(0, 1).to(chosen.device)
            replay = replay_routing(Routing(step_choice, scores=None))
            assert replay is not None
            return replay(scores, chosen)

        return replay_step


def takes(model: nn.Module, argument: str) -> bool:
    """Return whether a model's `forward` has a parameter of this name."""
    return argument in inspect.signature(model.forward).parameters


def accepts(model: nn.Module, argument: str) -> bool:
    """Return whether a model's `forward` takes a keyword, by name or through `**kwargs`."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return takes_any or argument in parameters


@contextmanager
def _detect_missing_arguments(model: nn.Module) -> Iterator[None]:
    """Raise `NotSupportedError` if `forward` rejects a usual argument that it does not name."""
    try:
        yield
    except TypeError as error:
        for name in _USUAL_ARGUMENTS:
            if f"argument '{name}'" in str(error) and not takes(model, name):
                raise NotSupportedError(f"its forward takes no {name}") from None
        raise


def call_forward(model: nn.Module, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
    """Call a model, and return its logits and its whole output."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    by_keyword = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
    # The model gets a copy, since it may change its input in place.
    given_ids = input_ids.clone()
    with errors_blame_model(CANNOT_RUN), _detect_missing_arguments(model):
        if takes(model, "input_ids") or (parameters and parameters[0].kind in by_keyword):
            output = model(input_ids=given_ids, **kwargs)
        else:
            output = model(given_ids, **kwargs)
    logits = _field(output, "logits")
    if logits is None:
        # A tuple may start with a loss that is None.
        values = output if isinstance(output, tuple | list) else [output]
        logits = next((value for value in values if isinstance(value, Tensor)), None)
    if not isinstance(logits, Tensor):
        raise ModelRunError(f"it gives a {type(output).__name__} without logits")
    if logits.shape[:-1] != input_ids.shape:
        raise ModelRunError(f"it gives {list(logits.shape)}, not logits for each token")
    return logits.float(), output


def forward_logits(model: nn.Module, batch: Batch, replay: ExpertReplay) -> Tensor:
    """Return the logits of one forward pass. Only a padded batch comes with a mask."""
    if batch.attention_mask.all():
        logits, _ = call_forward(model, batch.input_ids)
    else:
        mask = {"attention_mask": batch.attention_mask.long()}
        positions = {"position_ids": batch.position_ids}
        logits, _ = call_with_optional(model, batch.input_ids, mask, positions)
    return logits


def cached_logits(model: nn.Module, batch: Batch, replay: ExpertReplay) -> Tensor:
    """Return the last tokens' logits, from calls of `forward` that pass its cache along."""
    length = batch.input_ids.shape[1]
    cache: dict[str, Any] = {}
    last_logits = []
    start = 0
    for end in range(length - DECODED_TOKENS, length + 1):
        replay.end = end
        optional = {
            "use_cache": True,
            "attention_mask": batch.attention_mask[:, :end].long(),
            "position_ids": batch.position_ids[:, start:end],
        }
        if takes(model, "cache_position"):
            optional["cache_position"] = batch.position_ids[0, start:end]
        logits, output = call_with_optional(model, batch.input_ids[:, start:end], cache, optional)
        last_logits.append(logits[:, -1].clone())
        cache = _cache_argument(model, output)
        start = end
    return torch.stack(last_logits, dim=1)


def generated_logits(model: Any, batch: Batch, replay: ExpertReplay) -> Tensor:
    """Return the last tokens' logits from `generate`, which is forced to produce those tokens."""
    _require_generate(model)
    length = batch.input_ids.shape[1]
    prompt_length = length - DECODED_TOKENS
    replay.end = prompt_length
    logits: list[Tensor] = []

    def force_next_token(generated: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores.float().clone())
        tokens = batch.input_ids[:, min(replay.end, length - 1), None].to(scores.device)
        replay.end += 1
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0)

    with errors_blame_model("it cannot generate"), _detect_missing_arguments(model):
        # The model's other defaults might penalize some token, or stop at one.
        greedy = GenerationConfig(
            max_new_tokens=DECODED_TOKENS + 1,
            use_cache=model.generation_config.use_cache is not False,
            do_sample=False,
        )
        with patches.replace_attribute(model, "generation_config", greedy):
            model.generate(
                batch.input_ids[:, :prompt_length].clone(),
                attention_mask=batch.attention_mask[:, :prompt_length].long(),
                logits_processor=[force_next_token],
            )
    if len(logits) != DECODED_TOKENS + 1:
        raise NotSupportedError(_UNUSUAL_GENERATE)
    return torch.stack(logits, dim=1)


def _require_generate(model: Any) -> None:
    """Raise `NotSupportedError` unless `generate` can be called as in transformers."""
    if not hasattr(model, "generate"):
        raise NotSupportedError("it has no generate method")
    if getattr(model, "generation_config", None) is None:
        raise NotSupportedError(_UNUSUAL_GENERATE)
    try:
        inspect.signature(model.generate).bind(None, attention_mask=None, logits_processor=None)
    except TypeError:
        raise NotSupportedError(_UNUSUAL_GENERATE) from None
    if not accepts(model, "attention_mask"):
        raise NotSupportedError("its forward takes no attention_mask")


def call_with_optional(
    model: nn.Module, input_ids: Tensor, required: dict[str, Any], optional: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Call a model with as many of the `optional` keyword arguments as it accepts."""
    named = {name: value for name, value in optional.items() if takes(model, name)}
    if len(named) < len(optional):
        # `**kwargs` may accept the others, or hand them to a function that does not.
        with suppress(NotSupportedError):
            return call_forward(model, input_ids, **required, **optional)
    return call_forward(model, input_ids, **required, **named)


def _cache_argument(model: nn.Module, output: Any) -> dict[str, Any]:
    """Return the cache in a model's output, as the keyword argument of its next call."""
    for name in _CACHE_NAMES:
        cache = _field(output, name)
        if cache is not None:
            named_in_forward = [other for other in _CACHE_NAMES if takes(model, other)]
            if named_in_forward and name not in named_in_forward:
                return {named_in_forward[0]: cache}
            return {name: cache}
    raise NotSupportedError("its forward returns no cache")


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
