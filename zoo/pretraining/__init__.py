"""Pretraining of the shearlite family by feature distillation.

These scripts train on PyTorch, on a GPU if there is one. They also need timm, and JAX for the
procedural images.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares a GPU with PyTorch.
