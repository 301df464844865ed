"""Give the numbers of a generation config the types that transformers insists on."""

from typing import Any

from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints

_FLOAT_KEYS = ("temperature", "repetition_penalty", "encoder_repetition_penalty")
_INT_KEYS = (
    "top_k",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "decoder_start_token_id",
    "num_assistant_tokens",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "prefill_chunk_size",
)


def with_required_types(generation: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with `temperature: 2` as 2.0, `top_k: 50.0` as 50, and so on.

    Import records of earlier releases hold every whole number as an integer. All other values stay
    as they are written.
    """
    typed = dict(generation)
    for key, value in generation.items():
        # A value of 1 turns the setting off, and transformers then takes either type.
        if key in _FLOAT_KEYS and value != 1:
            typed[key] = _as_float(value)
        elif key in _INT_KEYS:
            typed[key] = whole_floats_as_ints(value)
        elif key == "sequence_bias" and isinstance(value, list):
            typed[key] = [_typed_bias(entry) for entry in value]
    return typed


def _typed_bias(entry: Any) -> Any:
    match entry:
        case [token_ids, bias]:
            return [whole_floats_as_ints(token_ids), _as_float(bias)]
    return entry


def _as_float(value: Any) -> Any:
    return float(value) if type(value) is int and abs(value) < 1 << 53 else value
