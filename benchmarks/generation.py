"""Print the seconds that one more token takes, after prompts of some lengths.

python -m benchmarks.generation ours|peer EXPORT LENGTH...
"""

import statistics
import sys
import time

import torch
from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeForCausalLM
from transformers import AutoModelForCausalLM

from olmo_hybrid.parity.runners.transformers.patches import upstream_on_cpu


def cached(export: str, length: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, trust_remote_code=True
    )
    ids, times = torch.randint(1000, (1, length + 32)), []
    cache = model(ids[:, :length], logits_to_keep=1).cache
    for token in ids[:, length:].split(1, dim=1):
        start = time.perf_counter()
        model(token, cache=cache)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def recomputed(export: str, length: int) -> float:
    with upstream_on_cpu():
        model = Olmo3MoeForCausalLM.from_pretrained(export, dtype=torch.float32)
        start = time.perf_counter()
        model(torch.randint(1000, (1, length)), use_cache=False, logits_to_keep=1)
        return time.perf_counter() - start


if __name__ == "__main__":
    run = cached if sys.argv[1] == "ours" else recomputed
    with torch.no_grad():
        print(*[run(sys.argv[2], int(length)) for length in sys.argv[3:]])
