"""Training on data collected under local privacy, after Carey, Bhaila and Wu, "Randomized
Response Has No Disparate Impact on Model Accuracy", section IV."""
