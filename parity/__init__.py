"""Prove that a Hugging Face model computes what its OLMo-core source does, or say why not.

torch is imported only when one of the functions is called.
"""

from olmo_hybrid.parity.demo import demo
from olmo_hybrid.parity.options import ParityOptions
from olmo_hybrid.parity.parity import parity
from olmo_hybrid.parity.record import record
from olmo_hybrid.parity.report.report import Report

__all__ = ["ParityOptions", "Report", "demo", "parity", "record"]
