"""Find which of the source's weights a port holds, from their values alone."""
