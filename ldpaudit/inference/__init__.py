"""Measures how often a prediction survives when the model's inputs arrive randomised.

Read `stage` first, then `chunks` and `analysis`. The exact methods are `enumeration`, `trees`,
`linear` and `networks`, and `sampling` serves where none of them applies.
"""
