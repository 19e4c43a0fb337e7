"""Turns each row's predictions into metrics with confidence intervals, for both stages.

`tally` adds up the rows' scores by group and class, as `sums`. `intervals` and `gaps` compute
estimates from those sums, `catalogue` declares the metrics, and `measuring` fills in the records.
`ranking` computes the metrics of a model's scores.
"""
