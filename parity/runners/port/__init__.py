"""A model whose code is the user's own."""
