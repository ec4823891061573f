"""Train, validation and test splits that do not leak into one another."""
