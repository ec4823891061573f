"""How models are executed: batching, distribution and optimizations that change no result."""
