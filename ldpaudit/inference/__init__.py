"""Measures how often a prediction survives when the model's inputs arrive randomised.

Read `stage` first, then `chunks` and `analysis`, which says which model gets which method. The
exact methods are `enumeration`, `trees`, `linear` and `networks`, and `sampling` serves where none
of them applies. `method` has their budgets and self-check, `tracing` follows the private columns
through a model's preprocessing, and `cells` and `regions` hold the mathematics that they share.
"""
