"""Views that need no knowledge of the defense: they are found by looking at what the model computes."""
