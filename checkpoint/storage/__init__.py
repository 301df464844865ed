"""Where bytes are: places, local and remote folders, and output that appears whole."""
