"""Prove that a Hugging Face model computes what its OLMo-core source does, or say why not.

torch is imported only when one of the functions is called.
"""

from .checking import parity
from .demonstration import demo
from .options import ParityOptions
from .recording import record
from .report.report import Report

__all__ = ["ParityOptions", "Report", "demo", "parity", "record"]
