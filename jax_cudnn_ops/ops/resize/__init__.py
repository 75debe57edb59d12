"""Resizing of images and volumes."""
