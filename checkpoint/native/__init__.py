"""An OLMo-core step: finding its weights, and its config in today's schema."""
