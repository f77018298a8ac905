"""Where a run's time went, and what would win most of it back."""
