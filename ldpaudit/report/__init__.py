"""Outputs rendered from a result alone. Import each by name: some load heavy libraries."""
