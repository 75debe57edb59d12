"""Times the ops beside their peers and the memory floor. Run `python -m benchmarks --help`."""
