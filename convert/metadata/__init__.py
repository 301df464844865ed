"""All that an export has besides its network: tokenizer, length, ids and their origin."""
