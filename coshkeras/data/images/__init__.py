"""Decoding and resizing of image files and arrays."""
