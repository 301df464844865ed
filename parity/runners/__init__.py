"""The things that can be compared. Each is a `ModelRunner`."""
