"""Comparing a new audit with an approved one, to catch regressions."""
