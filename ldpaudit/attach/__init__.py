"""Joins a model to its data, and checks that the pair can be audited.

`attaching` is the entry point, and its result is a `subject.Subject`. On the way, `input_values`
finds the form in which the model wants each column, by `probing` it, and `inspection` and `people`
gather findings. `proxies` and `provenance` add to the result when an audit runs.
"""
