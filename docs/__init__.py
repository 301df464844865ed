"""The pages of the manual. The wheel carries them, so that `olmo-hybrid docs` can print them."""
