"""Prove that a Hugging Face model computes what its OLMo-core source does, or say why not.

torch is imported only when one of the functions is called.
"""

from .api import demo, parity, record
from .options import ParityOptions
from .report import Report

__all__ = ["ParityOptions", "Report", "demo", "parity", "record"]
