"""One file for each pattern that `accelerate` replaces."""
