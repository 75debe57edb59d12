"""Private. The ops, one folder or file for each family, and the primitives they are made of."""
