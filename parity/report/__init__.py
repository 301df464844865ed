"""The outcome of a run: as data, as a page and as the receipt in an export."""
