"""Reading a fitted model's insides: its trees or coefficients, and the steps around them."""
