"""Running trained models, in Keras or in an export's own runtime."""
