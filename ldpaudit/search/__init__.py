"""Searching for the least ε that meets the gate's targets.

There is one search, the fixed-sequence test in `fixed_sequence`, and there are two proposers that
feed it. `recommend` proposes standard mechanisms, which `standard` chooses. `design` proposes plans
that are made for the model by `designers`, from `cells` and a `linear_program`, or by
`questions`, for a plan that asks. `split` keeps the rows that designed a plan apart from those that
judge it.
"""
