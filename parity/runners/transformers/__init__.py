"""An export as transformers loads and runs it."""
