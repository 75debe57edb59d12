"""Batch, layer, RMS, instance and group norm."""
