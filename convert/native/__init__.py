"""Open an OLMo-core checkpoint, even one whose config does not describe its model."""
