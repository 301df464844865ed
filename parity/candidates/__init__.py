"""One file for each kind of candidate, with everything that is particular to checking it."""
