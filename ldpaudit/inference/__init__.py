"""How often a prediction survives when the inputs arrive randomised."""
