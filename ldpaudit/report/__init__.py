"""Renders every output from a result alone: the report, the CI files and MLflow's metrics.

- `wording`, `advice`, `topics` and `page_one` write the sentences that all formats share.
- `metric_tables`, `privacy`, `plans` and `charts` work out what the report's sections show.
- `pages`, `summary` and `mlflow` lay those out, and `folder` writes the files.

Import each module by name, since `pages` loads libraries that the others do not need.
"""
