"""What tests share: the rows, their oracles, and the stand-ins for a GPU."""
