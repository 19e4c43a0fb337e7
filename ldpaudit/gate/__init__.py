"""The gate: the user's limits, and the verdict that a result earns under them."""
