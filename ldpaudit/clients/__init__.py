"""Clients: the programs that run a plan on a person's device.

`export` writes them from the templates in `code/`. `verification` and `deviations` test whether a
client's sampled answers follow its plan. `black_box` tests the ε of any randomiser, with no plan.
"""
