"""Read and write stored tensors, local or remote, without torch."""

from olmo_hybrid.checkpoint.errors import Refusal

__all__ = ["Refusal"]
