"""What every room needs: errors, options, progress, storage, hardware, randomness and limits."""
