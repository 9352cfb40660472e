"""One training loop for every defense."""
