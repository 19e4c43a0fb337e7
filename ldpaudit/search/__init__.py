"""Designing a plan for the model.

The best mechanism for a task is close to randomized response over a few well-chosen outputs
(Kairouz, Oh and Viswanath 2014; Ghazi et al. 2023). A tree gives the cells, and over fixed cells a
linear program gives the best responses and weights.
"""
