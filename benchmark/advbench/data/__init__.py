"""Labelled images, and the data sets that supply them."""
