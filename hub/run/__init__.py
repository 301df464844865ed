"""A training run as `series` sees it: its steps, their branch names, states and results."""
