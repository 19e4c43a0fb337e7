"""Reading tables, and turning their columns into what a model and the metrics need.

The data passes through four steps. `tables` reads a source as it is, `loading` chooses the rows,
`model_types` gives the columns the types that the model was trained on, and `rows` holds the
result.
"""
