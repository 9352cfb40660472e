"""Other people's runs and images: check them, dispute a row with them, merge them. Nothing in them is ever run."""
