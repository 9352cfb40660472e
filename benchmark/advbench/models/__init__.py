"""A user's model, made safe to call; its weights, its fingerprint and its faster copies."""
