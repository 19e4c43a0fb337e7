"""The training stage: what it costs to train a model on data collected under local privacy.

It follows Carey, Bhaila and Wu, "Randomized Response Has No Disparate Impact on Model Accuracy",
section IV. One run randomises the training set once (its labels, its private features or both),
applies a correction, fits a fresh copy of the model with the run's seed, and predicts the test set,
either clean or randomised too. No model is ever chosen by its test score.

`stage` lists the conditions to audit, and turns their runs into the result's candidates. `runs`
simulates collecting the training set, and has a `trainer` fit a copy on it.
"""
