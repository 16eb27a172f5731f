"""What the entry points do, and their fallbacks."""
