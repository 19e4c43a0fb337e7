"""The training stage: what it costs to train a model on data collected under local privacy.

It follows Carey, Bhaila and Wu, "Randomized Response Has No Disparate Impact on Model Accuracy",
section IV. `planning` lists the conditions to audit, `collection` simulates collecting the training
set, `runs` fits a copy of the model on it, and `stage` turns the runs into the result's candidates.
"""
