"""Everything in an export besides the model itself: tokenizer, generation settings, origin."""
