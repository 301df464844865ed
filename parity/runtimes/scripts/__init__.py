"""These run in a runtime's environment, so they import nothing of this package."""
