"""The keys of config.json that runtimes act on, and the values at which they change nothing.

They were read in transformers 5.24, vLLM 0.32 and mlx-lm 0.32.
"""

from typing import Any

from olmo_hybrid.convert.families.family import Family
from olmo_hybrid.convert.families.hf_config import Config

INERT_KEYS = {
    # Used only in training.
    "attention_dropout",
    "gradient_checkpointing",
    "init_std",
    "initializer_factor",
    "initializer_range",
    "linear_a_log_max",
    "linear_a_log_min",
    "linear_dt_init_floor",
    "linear_dt_max",
    "linear_dt_min",
    "pretraining_tp",
    "router_aux_loss_coef",
    # Used only by other heads than the language model's.
    "classifier_dropout",
    "hidden_dropout",
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "token_classification_bias",
    # What a call returns besides the logits.
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "tie_last_hidden_states",
    # Speed and memory.
    "chunk_size_feed_forward",
    "use_cache",
    # Used only by draft models.
    "chain_hidden_post_norm",
    "mtp_hidden_states_first",
    # Used only in OLMo-core's training.
    "attention_gate_full_precision",
    "dense_layers_use_shared_expert",
    "fused_blocks",
    "global_load_balancing",
    "emo_eos_token_id",
    "emo_min_document_expert_pool",
    "emo_max_document_expert_pool",
    "emo_eval_document_expert_pool",
    "router_z_loss_coef",
    # Bookkeeping.
    "_name_or_path",
    "_sliding_window_pattern",
    "model_name",
    "transformers_version",
}
"""Keys that transformers reads, but that change no logit and no generated token."""

_NEUTRAL_IF_NULL = (
    "attention_chunk_size",
    "attention_head_dim",
    "attribute_map",
    "block_configs",
    "clip_qkv",
    "compression_config",
    "decoder",
    "distributed_config",
    "dual_chunk_attention_config",
    "encoder_config",
    "extra_files",
    "extra_config_files",
    "final_logit_softcapping",
    "fusion_config",
    "generator",
    "head_dtype",
    "kv_lora_rank",
    "kv_sharing_modes",
    "logits_mup_width_multiplier",
    "qk_head_dim",
    "quantization",
    "rotary_emb_base",
    "rotary_emb_fraction",
    "rotary_pct",
    "sep_token_id",
    "sliding_window",
    "text_config",
    "text_encoder",
    "tokenizer_class",
    "unpadded_vocab_size",
    "vision_config",
)
_NEUTRAL_IF_FALSE = (
    "bias",
    "is_encoder_decoder",
    "mlp_bias",
    "multi_query",
    "qkv_bias",
    "quantize_activations",
    "rope_traditional",
    "use_bidirectional_attention",
)
# Other names for max_position_embeddings.
_LENGTH_KEYS = (
    "max_seq_len",
    "max_seq_length",
    "max_sequence_length",
    "max_target_positions",
    "model_max_length",
    "n_positions",
    "seq_len",
    "seq_length",
)
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEUTRAL_IF_NULL, ()),
    **dict.fromkeys(_NEUTRAL_IF_FALSE, (False,)),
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


def neutral_values(config: Config, written: Config, family: Family) -> dict[str, tuple[Any, ...]]:
    """Return, for each known key, the values besides null that do not change the model.

    Args:
        config: The stored config.
        written: The config that the family writes for the same model.
        family: The model's family.
    """
    allowed = NEUTRAL | dict.fromkeys(_LENGTH_KEYS, (config.get("max_position_embeddings"),))
    allowed["layer_types"] = (["full_attention"] * written["num_hidden_layers"],)
    allowed |= {key: (value,) for key, value in written.items()}
    if config.get("use_sliding_window") is False:
        del allowed["sliding_window"]
    elif written.get("sliding_window", 0) is None and "use_sliding_window" not in written:
        # With no sliding layers, transformers writes its default here, and OLMo-core the head_dim.
        allowed["sliding_window"] += (family.defaults["sliding_window"], written["head_dim"])
    return allowed
