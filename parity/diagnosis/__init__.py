"""Find why a layer fails, by undoing known faults until it agrees with the original."""
