"""Read and write stored tensors, local or remote, without torch."""

from .errors import Refusal

__all__ = ["Refusal"]
