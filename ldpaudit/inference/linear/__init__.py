"""Exact or bounded class probabilities for linear models, whose score is a sum of terms."""
