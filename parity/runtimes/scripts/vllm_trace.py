"""Record vLLM's log-probabilities, of a prompt and of a few tokens that it decodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import vllm  # type: ignore[import-not-found]
from safetensors.numpy import save_file

VERSION = vllm.__version__
_LIKELIEST = 20
_CACHE_BYTES = 2 << 30


def run(request: dict[str, Any], folder: Path, reached: Callable[..., None]) -> None:
    ids, decoded = request["input_ids"], request["decoded"]
    engine = vllm.LLM(
        model=request["model"],
        dtype=request["dtype"],
        enforce_eager=True,
        skip_tokenizer_init=True,
        generation_config="vllm",
        max_model_len=len(ids) + decoded + 1,
        max_num_seqs=1,
        kv_cache_memory_bytes=max(_CACHE_BYTES, 2 * request["cache_bytes"]),
    )
    reached(stage="run")
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=decoded + 1,
        ignore_eos=True,
        detokenize=False,
        logprobs=_LIKELIEST,
        prompt_logprobs=_LIKELIEST,
    )
    (result,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    (answer,) = result.outputs
    # A row has the next token and the likeliest, among which that may be.
    rows = [
        (list(row.items()) * 2)[: _LIKELIEST + 1]
        for row in (*result.prompt_logprobs[1:], *answer.logprobs)
    ]
    trace = {
        "input_ids": np.array([[*ids, *answer.token_ids[:-1]]]),
        "tokens": np.array([[token for token, _ in row] for row in rows]),
        "log_probabilities": np.array([[p.logprob for _, p in row] for row in rows], np.float32),
    }
    save_file(trace, str(folder / "trace.safetensors"))
