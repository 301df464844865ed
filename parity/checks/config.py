"""Does config.json describe the source to every reader: transformers, its cache, vLLM and mlx-lm?

The keys below were read in transformers 5.24, vLLM 0.32 and mlx-lm 0.32.
"""

import json
from collections.abc import Iterator
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.architecture import Architecture, differences, summarise
from olmo_hybrid.convert.families.keys import Config
from olmo_hybrid.convert.hf.model import HfModel

from ..findings import Finding, Note, Outcome

INERT = {
    "training": "attention_dropout gradient_checkpointing init_std initializer_factor "
    "initializer_range router_aux_loss_coef",
    "other heads": "classifier_dropout hidden_dropout id2label label2id num_labels problem_type "
    "token_classification_bias",
    "what a call also returns": "output_attentions output_hidden_states output_router_logits "
    "tie_last_hidden_states",
    "speed": "chunk_size_feed_forward use_cache",
    "draft models": "chain_hidden_post_norm mtp_hidden_states_first",
    "OLMo-core's training": "attention_gate_full_precision dense_layers_use_shared_expert "
    "global_load_balancing emo_eos_token_id emo_min_document_expert_pool "
    "emo_max_document_expert_pool emo_eval_document_expert_pool router_z_loss_coef",
    "bookkeeping": "_name_or_path model_name transformers_version",
}
"""Keys that transformers reads but that change no logit and no generated token, by what they do."""

_UNSET = """attention_chunk_size attention_head_dim attribute_map block_configs clip_qkv
compression_config decoder distributed_config dual_chunk_attention_config encoder_config extra_files
extra_config_files final_logit_softcapping fusion_config generator head_dtype kv_lora_rank
kv_sharing_modes logits_mup_width_multiplier qk_head_dim
quantization rotary_emb_base rotary_emb_fraction
rotary_pct sep_token_id sliding_window text_config text_encoder tokenizer_class
unpadded_vocab_size vision_config"""
_OFF = """bias is_encoder_decoder mlp_bias multi_query qkv_bias quantize_activations
rope_traditional use_bidirectional_attention"""
_LENGTHS = """max_seq_len max_seq_length max_sequence_length max_target_positions model_max_length
n_positions seq_len seq_length"""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_UNSET.split(), ()),
    **dict.fromkeys(_OFF.split(), (False,)),
    **dict.fromkeys(("attn_output_gate", "return_dict"), (True,)),
    **dict.fromkeys(("logit_scale", "number_of_conv_states", "partial_rotary_factor"), (1,)),
    # Others need a GPU, or name code on the Hub.
    **dict.fromkeys(("attn_implementation", "_attn_implementation"), ("sdpa", "eager")),
    **dict.fromkeys(
        ("experts_implementation", "_experts_implementation"), ("eager", "batched_mm", "grouped_mm")
    ),
    "layer_norm_epsilon": (1e-5,),
}
"""Keys that some runtime acts on, with the values besides null at which they do nothing."""

_OTHER_DEFAULTS = {
    "linear_allow_neg_eigval": ("vLLM", False),
    "tie_word_embeddings": ("mlx-lm", True),
}
_OLDER_ROPE = ("rope_theta", "rope_scaling")
# Reading the config has judged these by what they mean.
_SPELLED_MANY_WAYS = (
    "hidden_act",
    "rope_parameters",
    *_OLDER_ROPE,
    "auto_map",
)


def check_config(export: HfModel, source: Architecture | None) -> Iterator[Outcome]:
    """Without `source`, the model that transformers builds is what other readers are held to."""
    try:
        built = export.family.read(export.config)
    except Refusal as refusal:
        yield _fault(str(refusal).partition(", but ")[0] + ", which the source cannot have")
        return
    faults = summarise(differences(source or built, built, "the export"))
    if source and built.tied and not source.tied:
        faults.append("tie_word_embeddings is true, but the source has a head of its own")
    yield from map(_fault, faults)
    if not faults and not export.family.misfits(built):
        written = export.family.write(built)
        yield from _check_keys(export, written)
        yield from _check_rope(export, written)


def _check_keys(export: HfModel, written: Config) -> Iterator[Outcome]:
    config, inert = export.config, " ".join(INERT.values()).split()
    allowed = NEUTRAL | dict.fromkeys(_LENGTHS.split(), (config.get("max_position_embeddings"),))
    allowed["layer_types"] = (["full_attention"] * written["num_hidden_layers"],)
    allowed |= {key: (value,) for key, value in written.items()}
    if config.get("use_sliding_window") is False:
        del allowed["sliding_window"]
    elif written.get("sliding_window", 0) is None and "use_sliding_window" not in written:
        # For layers that there are none of, transformers writes its default, and OLMo-core this.
        allowed["sliding_window"] += (export.family.defaults["sliding_window"], written["head_dim"])
    for key, value in config.items():
        if key in allowed and key not in (*inert, *_SPELLED_MANY_WAYS, *export.family.free_keys):
            right = allowed[key]
            if value is not None and value not in right:
                wanted = _shown(right[0]) if right and right[0] is not None else "absent"
                yield _fault(f"{key} is {_shown(value)}, but for the source it should be {wanted}")
    if not (export.wrapper or config.get("architectures")):
        yield _fault("architectures is missing, and vLLM chooses its model by that")
    for key, (runtime, assumed) in _OTHER_DEFAULTS.items():
        if not export.wrapper and config.get(key) is None and written.get(key, assumed) != assumed:
            yield _fault(f"{key} is missing, so {runtime} would take it for {_shown(assumed)}")


def _check_rope(export: HfModel, written: Config) -> Iterator[Outcome]:
    """Runtimes differ in which spelling they read, so each must be right by itself."""
    config, family = export.config, export.family
    theta = (written | (written["rope_parameters"] or {}))["rope_theta"]
    if config.get("rope_theta", theta) != theta:
        yield _fault(f"rope_theta is {_shown(config['rope_theta'])}, but should be {_shown(theta)}")
        return

    def differs(left_out: str, wanted: Config) -> bool:
        try:
            alone = family.read({key: value for key, value in config.items() if key != left_out})
            return any(differences(family.read(wanted), alone, ""))
        except Refusal:
            return True

    if config.get("rope_parameters") and differs("rope_scaling", written):
        yield _fault("rope_parameters alone gives another RoPE than the source's")
    older = {key: value for key, value in written.items() if key != "rope_parameters"}
    if "rope_theta" in written and not family.bundle and differs("rope_parameters", older):
        if any(config.get(key) for key in _OLDER_ROPE):
            yield _fault("rope_theta and rope_scaling give another RoPE than the source's")
        else:
            yield Note(
                "As save_pretrained leaves it, the config has no top-level rope_theta or "
                "rope_scaling. mlx-lm reads only those for most families."
            )
    for parameters in _rope_objects([config.get("rope_parameters"), config.get("rope_scaling")]):
        kind = parameters.get("rope_type", parameters.get("type"))
        if parameters.get("type", kind) != kind:
            yield _fault(f"RoPE's type is {_shown(parameters['type'])}, but its rope_type is not")
        fraction = written.get("partial_rotary_factor", 1)
        if parameters.get("partial_rotary_factor", fraction) != fraction:
            yield _fault(f"RoPE's partial_rotary_factor should be {fraction}")


def _rope_objects(values: Any) -> Iterator[Config]:
    for value in values:
        if isinstance(value, dict):
            yield value
            yield from _rope_objects(value.values())


def _fault(message: str) -> Finding:
    return Finding("config", None, CONFIG, message)


def _shown(value: Any) -> str:
    return brief(json.dumps(value), 80)
