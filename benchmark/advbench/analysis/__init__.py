"""Analyses explain models rather than score them. Each gives a table and a figure."""
