"""The parts of `series`: finding a run's steps, and carrying each to the Hub."""
