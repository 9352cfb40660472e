"""Defenses that once fooled the field, each beside the attack that an expert would write for it."""
