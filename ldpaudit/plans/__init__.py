"""Plans: finite mechanisms in whole numbers, which a client runs and a reviewer can check."""
