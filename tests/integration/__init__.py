"""The library with other frameworks, its examples, its manual and its package."""
