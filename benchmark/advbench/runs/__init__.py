"""From a request to run records: what to train, what to attack, and what can be reused."""
