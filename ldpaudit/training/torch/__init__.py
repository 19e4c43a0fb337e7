"""Retraining torch modules. Importing a module of this package imports torch."""
