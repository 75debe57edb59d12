"""Scans as kernels that are generated from their bodies. docs/internals.md follows one through."""
