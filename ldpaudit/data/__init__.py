"""Reading tables, and turning their columns into what a model and the figures need."""
