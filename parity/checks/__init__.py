"""The checks. A `Check` needs both models running, and a `check_*` function is called directly."""
