"""What an attacker may change, what counts as a break, and the PGD loop that works within both."""
