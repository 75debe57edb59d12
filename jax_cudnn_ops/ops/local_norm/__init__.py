"""Local response and divisive norm."""
