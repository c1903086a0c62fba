"""Array plumbing and special functions, with no statistics in them."""
