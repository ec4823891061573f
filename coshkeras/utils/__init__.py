"""Helpers that do not depend on Keras: validation, file writing, imports and text."""
