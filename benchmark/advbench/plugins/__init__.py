"""The registry, the hooks, and the contracts that belong to no other room."""
