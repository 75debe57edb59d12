"""The spatial transformer."""
