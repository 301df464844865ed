"""Benchmarks that time whole processes. Run `python -m benchmarks --help`."""
