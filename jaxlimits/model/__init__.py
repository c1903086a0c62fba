"""Models: their description, and the pure JAX functions made from it."""
