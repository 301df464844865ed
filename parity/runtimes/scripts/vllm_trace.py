"""Record vLLM's log-probabilities, of a prompt and of a few tokens that it decodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import vllm  # type: ignore[import-not-found]
from safetensors.numpy import save_file

VERSION = vllm.__version__
_TOP_K = 20
_CACHE_BYTES = 2 << 30
# vLLM starts only if this share of the GPU is free. With a given cache size, it limits nothing.
_GPU_SHARE = 0.05


def run(request: dict[str, Any], folder: Path, update_status: Callable[..., None]) -> None:
    """Write `trace.safetensors` in `folder`."""
    ids = request["input_ids"]
    num_decoded = request["decoded"]
    engine = vllm.LLM(
        model=request["model"],
        dtype=request["dtype"],
        enforce_eager=True,
        skip_tokenizer_init=True,
        generation_config="vllm",
        max_model_len=len(ids) + num_decoded + 1,
        max_num_seqs=1,
        gpu_memory_utilization=_GPU_SHARE,
        kv_cache_memory_bytes=max(_CACHE_BYTES, 2 * request["cache_bytes"]),
    )
    update_status(stage="run")
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=num_decoded + 1,
        ignore_eos=True,
        detokenize=False,
        logprobs=_TOP_K,
        prompt_logprobs=_TOP_K,
    )
    (result,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    (answer,) = result.outputs
    tokens = []
    log_probabilities = []
    for position in (*result.prompt_logprobs[1:], *answer.logprobs):
        # vLLM gives the next token and the top k. If it is among those there is one entry fewer,
        # so entries are repeated to give every row the same length.
        entries = (list(position.items()) * 2)[: _TOP_K + 1]
        tokens.append([token for token, _ in entries])
        log_probabilities.append([entry.logprob for _, entry in entries])
    trace = {
        "input_ids": np.array([[*ids, *answer.token_ids[:-1]]]),
        "tokens": np.array(tokens),
        "log_probabilities": np.array(log_probabilities, np.float32),
    }
    save_file(trace, str(folder / "trace.safetensors"))
