"""Plans: finite mechanisms in whole numbers, which a client runs and a reviewer can check.

A plan divides the private columns into parts. In each part a decision tree puts a record in a cell,
and the cell's weights give the chance of each response. The device sends only the responses'
numbers, and the server decodes them into values for the model. The ε follows from the weights
alone, so anyone who has `plan.json` can work it out.

A plan that asks has one tree and no parts. The server writes each person a question from their
public inputs, and the response gives the model's class instead of values.

- `plan` has `Plan`, the keys of `plan.json`, and what `load_plan` refuses.
- `parts` has the trees and weights, and `questions` what a plan that asks has in their place.
- `columns` says how a record's values are read, and `tables` how whole tables are.
- `shares` estimates from collected responses how many people are in each cell.
"""
