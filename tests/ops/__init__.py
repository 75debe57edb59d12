"""What is particular to each family of ops."""
