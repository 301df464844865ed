"""Why a layer fails, found by undoing known faults."""
