from olmo_hybrid.convert.source import is_native  # noqa: F401  # TEMPORARY
