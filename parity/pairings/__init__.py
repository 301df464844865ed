"""For each kind of model that can be checked: set up both sides, and give every outcome."""
