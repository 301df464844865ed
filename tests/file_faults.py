"""Faults in an export's small files and precision, which no forward pass of 135 tokens shows."""

import json

from tests.support import editing


def setting(file, **fields):
    def plant(export):
        with editing(export / file) as document:
            document.update(fields)

    return plant


def writing(file, text):
    def plant(export):
        (export / file).parent.mkdir(exist_ok=True)
        (export / file).write_text(text if isinstance(text, str) else json.dumps(text))

    return plant


def config(**fields):
    return setting("config.json", **fields)


def downcast_final_norm(export):
    with editing(export / "model.safetensors") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"].bfloat16()


def swap_last_merges(export):
    with editing(export / "tokenizer.json") as tokenizer:
        merges = tokenizer["model"]["merges"]
        merges[-1], merges[-2] = merges[-2], merges[-1]


def strip_after_added_token(export):
    with editing(export / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"][1]["rstrip"] = True


# Each with the check that must fail.
FILE_FAULTS = {
    "A `sliding_window` that only the cache reads": (config(sliding_window=150), "config"),
    "An `attention_chunk_size`": (config(attention_chunk_size=150), "config"),
    "Another top-level `rope_theta`": (config(rope_theta=123_456.0), "config"),
    "Another class in `architectures`": (config(architectures=["MistralForCausalLM"]), "config"),
    "An attention kernel from the Hub": (config(attn_implementation="org/kernel"), "config"),
    "Another pad id": (config(pad_token_id=3), "config"),
    "A shorter context": (config(max_position_embeddings=200), "config"),
    "Another `dtype`": (config(dtype="float16"), "precision"),
    "One tensor in bfloat16": (downcast_final_norm, "precision"),
    "An `auto_map` to other code": (config(auto_map={"AutoModel": "org/x--m.M"}), "files"),
    "A modeling file": (writing("modeling_mine.py", ""), "files"),
    "A stray shard": (writing("model-00001-of-00002.safetensors", ""), "files"),
    "An added normalizer": (setting("tokenizer.json", normalizer={"type": "NFKC"}), "tokenizer"),
    "No decoder": (setting("tokenizer.json", decoder=None), "tokenizer"),
    "Two merges swapped": (swap_last_merges, "tokenizer"),
    "An added token that strips spaces": (strip_after_added_token, "tokenizer"),
    "Another chat template": (writing("chat_template.jinja", "{{ messages }}"), "tokenizer"),
    "One more named template": (writing("additional_chat_templates/tools.jinja", "x"), "tokenizer"),
    "A stop id dropped": (setting("generation_config.json", eos_token_id=496), "tokenizer"),
    "Sampling turned on": (setting("generation_config.json", do_sample=True), "config"),
}
