"""Start mlx-lm or vLLM in its own environment. `runners/runtime.py` reads what it writes."""
