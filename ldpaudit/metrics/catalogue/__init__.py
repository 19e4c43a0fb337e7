"""The metrics. Each `Metric` in a module of this folder is measured, stored and can be judged."""
