"""Private. The ops, one file per family, and the primitives they are made of."""
