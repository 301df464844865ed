from olmo_hybrid.parity.checks.files import check_precision  # noqa: F401  # TEMPORARY
