"""Whole-process measurements. Run `python -m benchmarks --help`."""
