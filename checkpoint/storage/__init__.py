"""Read bytes from local and remote folders, and write outputs atomically."""
