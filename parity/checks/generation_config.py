"""Can transformers generate with the export's generation config?

None of our own readers is used here: a mistake that the converter and the check share cancels out.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from olmo_hybrid.checkpoint.errors import shorten
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.convert.hf.model import HfFolder
from olmo_hybrid.convert.settings.values import SIZE
from olmo_hybrid.parity.findings import Finding


def check_generation_config(export: HfFolder, file: str) -> Iterator[Finding]:
    """`file` is the one that transformers takes the generation settings from."""
    vocab_size: Any = export.config.get("vocab_size")
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            settings = GenerationConfig.from_pretrained(
                export.folder.path, config_file_name=file, _from_model_config=file == CONFIG
            )
            # A port may call its vocabulary size something else.
            _prepare_generation(settings, vocab_size if SIZE.accepts(vocab_size) else 1 << 20)
    except MemoryError:
        raise
    except Exception as error:
        message = f"transformers cannot generate with {file}: {shorten(error).rstrip('.')}"
        yield Finding("config", None, file, message)


def _prepare_generation(settings: GenerationConfig, vocab_size: int) -> None:
    """Call `generate` on a model without layers, and stop once the logits processors have run."""
    config: Any = LlamaConfig.from_dict(
        {
            "vocab_size": vocab_size,
            "hidden_size": 2,
            "num_attention_heads": 1,
            "num_hidden_layers": 0,
            "tie_word_embeddings": True,
        }
    )
    model: Any = LlamaForCausalLM(config)
    model.generation_config = settings

    def process_logits(_model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> None:
        logits_processor(input_ids, torch.zeros(len(input_ids), vocab_size))

    # The settings that are overridden depend on the caller's prompt, tokenizer and machine.
    model.generate(
        torch.zeros(1, 2, dtype=torch.long),
        custom_generate=process_logits,
        max_new_tokens=settings.max_new_tokens or 1,
        stop_strings=None,
        token_healing=False,
        cache_implementation=None,
        use_cache=False,
    )
