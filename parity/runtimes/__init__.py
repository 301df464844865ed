"""Runtimes that serve models. Each runs in a process and an environment of its own."""
