"""Transposition, padding and copies."""
