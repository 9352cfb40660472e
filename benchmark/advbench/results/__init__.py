"""Run records, the columns of a row, and statistics."""
