"""Model code that is copied into exports made with --custom-code."""
