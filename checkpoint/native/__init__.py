"""Open an OLMo-core step: find its weights, and read its config in the current schema."""
