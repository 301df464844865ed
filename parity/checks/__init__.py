"""Each check is a function of what the two sides give, and yields what it finds."""
