"""What holds for every op, under every transformation."""
