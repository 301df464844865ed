"""Map weights between the two formats, and stream them to copy, compare or average them."""
