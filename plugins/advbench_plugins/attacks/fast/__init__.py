"""The fast search. docs/fast.md explains the method."""
