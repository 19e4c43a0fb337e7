"""From class probabilities by row to figures with intervals, for every stage."""
