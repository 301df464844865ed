"""Work out an export's context length, special token ids and generation config.

The ids can come from the training config, the tokenizer and its chat template, the model that was
imported, and the user's options.
"""

import re
from dataclasses import dataclass
from typing import Any

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, shorten
from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.checkpoint.native.step import Checkpoint, nested_value
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints
from olmo_hybrid.convert.metadata.chat_templates import TemplateRenderError, end_of_turn_ids
from olmo_hybrid.convert.metadata.export_metadata import ExportMetadata
from olmo_hybrid.convert.metadata.generation_types import with_required_types
from olmo_hybrid.convert.metadata.provenance import BOS, EOS, ID_KEYS, MAX_VOCAB_SIZE, PAD
from olmo_hybrid.convert.metadata.source_tokenizer import SourceTokenizer
from olmo_hybrid.convert.metadata.tokenizer import token_ids
from olmo_hybrid.convert.settings.values import LENGTH, whole

# Where training scripts keep the sequence length. The first that is set wins.
_LENGTH_FIELDS = (
    ("train_module", "max_sequence_length"),
    ("dataset", "sequence_length"),
    ("dataset", "max_sequence_length"),
    ("training", "max_seq_length"),
)
_USE_TRAINED_TOKENIZER = "Pass the tokenizer that it was trained with as --tokenizer."


@dataclass(frozen=True)
class GenerationSettings:
    """What an export says about how to use it."""

    length: int | None
    """Its `max_position_embeddings`."""
    config_ids: dict[str, Any]
    """The `*_token_id` keys of its config.json."""
    generation: dict[str, Any]
    """Its generation_config.json."""
    known_ids: dict[str, set[int]]
    """For each `*_token_id` key, every id that has that role anywhere in the source."""
    template_problem: str = ""
    """Why the chat template's stop token is unknown, unless the user has named one."""


def plan_generation_settings(
    checkpoint: Checkpoint,
    vocab_size: int,
    tokenizer: SourceTokenizer | None,
    metadata: ExportMetadata,
) -> GenerationSettings:
    """Return the settings for an export, or refuse a tokenizer that does not fit the model.

    Args:
        checkpoint: The source.
        vocab_size: The number of embedding rows in the export.
        tokenizer: The export's tokenizer.
        metadata: The user's options, and the model that was imported.
    """
    # An imported model gets its own ids back, unless it has been given another tokenizer.
    origin = metadata.origin
    keeps_imported_ids = origin is not None and metadata.tokenizer_digest is None
    imported_config_ids = {}
    imported_generation_ids = {}
    if origin and keeps_imported_ids:
        imported_config_ids = _ids_in_vocabulary(origin.token_ids, vocab_size)
        imported_generation_ids = _ids_in_vocabulary(origin.generation, vocab_size)

    trained_ids = {key: _trained_setting(checkpoint, key, vocab_size - 1) for key in ID_KEYS}
    tokenizer_ids: dict[str, int | None] = dict.fromkeys(ID_KEYS)
    tokenizer_stop_ids = []
    turn_end_ids = []
    template_problem = ""
    if tokenizer:
        _check_tokenizer_size(tokenizer, vocab_size, is_imported=keeps_imported_ids)
        _check_trained_eos(checkpoint, tokenizer, trained_ids[EOS])
        for key in ID_KEYS:
            tokenizer_ids[key] = tokenizer.special_id(key.removesuffix("_token_id"))
        tokenizer_stop_ids = [token_id for token_id in tokenizer.stop_ids if token_id < vocab_size]
        try:
            turn_end_ids = end_of_turn_ids(tokenizer)
        except TemplateRenderError as error:
            if not metadata.eos_tokens:
                template_problem = str(error)

    stop_ids = _unique_ids(
        tokenizer_ids[EOS],
        trained_ids[EOS],
        tokenizer_stop_ids,
        imported_generation_ids.get(EOS),
        turn_end_ids,
        [_resolve_eos_token(token, tokenizer, vocab_size) for token in metadata.eos_tokens],
    )
    # OLMo-core needs some pad id, and often has the EOS id there. transformers never trains the
    # pad token's embedding, so that id must not be passed on.
    trained_pad_id = None if trained_ids[PAD] == trained_ids[EOS] else trained_ids[PAD]
    bos_and_pad = {
        BOS: _first_id(trained_ids[BOS], tokenizer_ids[BOS]),
        PAD: _first_id(tokenizer_ids[PAD], trained_pad_id),
    }

    config_ids = bos_and_pad | imported_config_ids
    config_ids[EOS] = _config_eos(stop_ids, imported_config_ids.get(EOS))
    generation = with_required_types(origin.generation) if origin else {}
    generation |= bos_and_pad | imported_generation_ids
    generation[EOS] = _generation_eos(stop_ids, imported_generation_ids.get(EOS))

    sources = (trained_ids, tokenizer_ids, imported_config_ids, imported_generation_ids, generation)
    known_ids: dict[str, set[int]] = {key: set() for key in ID_KEYS}
    for source in sources:
        for key in ID_KEYS:
            known_ids[key].update(token_ids(source.get(key)))
    return GenerationSettings(
        length=_context_length(checkpoint, metadata),
        config_ids=config_ids,
        generation={key: value for key, value in generation.items() if value is not None},
        known_ids=known_ids,
        template_problem=template_problem,
    )


def used_vocab(
    checkpoint: Checkpoint, vocab_size: int, tokenizer: SourceTokenizer | None
) -> int | None:
    """Return how many embedding rows are tokens rather than padding, if that is known."""
    trained_size = _trained_setting(checkpoint, "vocab_size", vocab_size) or 0
    tokenizer_size = tokenizer.size if tokenizer else 0
    if not trained_size and not tokenizer_size:
        return None
    return min(vocab_size, max(trained_size, tokenizer_size))


def trained_length(experiment: dict[str, Any]) -> int | None:
    """Return the sequence length in an experiment config, if it has one."""
    for path in _LENGTH_FIELDS:
        length = whole_floats_as_ints(nested_value(experiment, *path))
        if length is None:
            continue
        if not LENGTH.accepts(length):
            raise Refusal(
                "invalid_config",
                f"The sequence length is {shorten(length)}.",
                "Pass a positive --max-sequence-length.",
            )
        return length
    return None


def _context_length(checkpoint: Checkpoint, metadata: ExportMetadata) -> int | None:
    if metadata.max_sequence_length:
        return metadata.max_sequence_length
    length = trained_length(checkpoint.experiment)
    if metadata.origin:
        # Fine-tuning on short texts does not shorten what the model learned before.
        return max(length or 0, metadata.origin.length)
    return length


def _config_eos(stop_ids: list[int], imported_eos: Any) -> Any:
    """Return the `eos_token_id` for config.json. Tools that read only that file expect one id."""
    imported_ids = set(token_ids(imported_eos))
    if imported_ids and imported_ids <= set(stop_ids):
        return imported_eos
    return _first_id(stop_ids)


def _generation_eos(stop_ids: list[int], imported_eos: Any) -> Any:
    """Return the `eos_token_id` for generation_config.json, which has every stop id."""
    if not stop_ids:
        return None
    if set(stop_ids) == set(token_ids(imported_eos)):
        return imported_eos
    return stop_ids[0] if len(stop_ids) == 1 else stop_ids


def _unique_ids(*values: Any) -> list[int]:
    """Return the ids in several config values, in order and without repeats."""
    return list(dict.fromkeys(token_id for value in values for token_id in token_ids(value)))


def _first_id(*values: Any) -> int | None:
    ids = _unique_ids(*values)
    return ids[0] if ids else None


def _ids_in_vocabulary(config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """Return a config's `*_token_id` keys, without the ids that are outside the vocabulary.

    Configs often keep their class's default ids, which a small vocabulary does not have.
    """
    if not config:
        return {}
    result: dict[str, Any] = {}
    for key in ID_KEYS:
        ids = [token_id for token_id in token_ids(config.get(key)) if token_id < vocab_size]
        if ids and isinstance(config[key], list):
            result[key] = ids
        else:
            result[key] = _first_id(ids)
    return result


def _trained_setting(checkpoint: Checkpoint, key: str, maximum: int) -> int | None:
    """Return an integer field of the tokenizer config that the model was trained with."""
    value = whole_floats_as_ints(checkpoint.tokenizer_setting(key))
    value_type = whole(maximum, 0)
    if value is not None and not value_type.accepts(value):
        raise bad_field(f"tokenizer.{key}", value, value_type.wanted)
    return value


def _check_tokenizer_size(
    tokenizer: SourceTokenizer, vocab_size: int, *, is_imported: bool
) -> None:
    """Refuse a tokenizer that has tokens for which the model has no embedding."""
    # A text model may be published with the image tokens of its multimodal sibling.
    allowed_ids = tokenizer.backend.get_added_tokens_decoder() if is_imported else {}
    if any(token_id not in allowed_ids for token_id in range(vocab_size, tokenizer.size)):
        raise Refusal(
            "tokenizer_mismatch",
            f"The tokenizer has {tokenizer.size:,} tokens but the model has only {vocab_size:,} "
            "embeddings.",
            _USE_TRAINED_TOKENIZER,
        )


def _check_trained_eos(checkpoint: Checkpoint, tokenizer: SourceTokenizer, eos: int | None) -> None:
    """Refuse a tokenizer of another size than in training, unless the trained EOS id fits it."""
    if _trained_setting(checkpoint, "vocab_size", MAX_VOCAB_SIZE) == tokenizer.size:
        return
    if eos is None or eos == tokenizer.special_id("eos"):
        return
    if eos not in tokenizer.backend.get_added_tokens_decoder():
        raise Refusal(
            "tokenizer_mismatch",
            f"The model was trained to end text with id {eos}, which is not a special token of "
            "this tokenizer.",
            _USE_TRAINED_TOKENIZER,
        )


def _resolve_eos_token(token: str, tokenizer: SourceTokenizer | None, vocab_size: int) -> int:
    """Return the id for a value of --eos-token, which is an id or a token's text."""
    if re.fullmatch(r"[0-9]{1,9}", token):
        if int(token) < vocab_size:
            return int(token)
    elif tokenizer:
        token_id = tokenizer.backend.token_to_id(token)
        if token_id is not None:
            return token_id
    raise FatalError(
        "invalid_option",
        f"--eos-token {shorten(token)} is not in the vocabulary.",
        "Give one token's text, or its id.",
    )
