"""Accuracy, selection and their gaps between groups, with intervals, for both stages."""
