"""Print the seconds that one more token takes, after a prompt of each given length.

python -m benchmarks.generation ours|peer EXPORT LENGTH...
"""

import statistics
import sys
import time

import torch
from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeForCausalLM
from transformers import AutoModelForCausalLM

from olmo_hybrid_ref.patches import olmo3moe_on_cpu


def time_with_cache(export: str, length: int) -> float:
    """Return the median seconds for one token in our class, after a prompt of this length."""
    model = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, trust_remote_code=True
    )
    input_ids = torch.randint(1000, (1, length + 32))
    times = []
    cache = model(input_ids[:, :length], logits_to_keep=1).cache
    for token in input_ids[:, length:].split(1, dim=1):
        start = time.perf_counter()
        model(token, cache=cache)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_without_cache(export: str, length: int) -> float:
    """Return the seconds for one token in OLMo-core's class, which reruns the whole prompt."""
    with olmo3moe_on_cpu():
        model = Olmo3MoeForCausalLM.from_pretrained(export, dtype=torch.float32)
        start = time.perf_counter()
        model(torch.randint(1000, (1, length)), use_cache=False, logits_to_keep=1)
        return time.perf_counter() - start


if __name__ == "__main__":
    time_token = time_with_cache if sys.argv[1] == "ours" else time_without_cache
    with torch.no_grad():
        print(*[time_token(sys.argv[2], int(length)) for length in sys.argv[3:]])
