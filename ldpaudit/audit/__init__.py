"""One audit from end to end: `Auditor`, the steps that it takes, and the `Result`."""
