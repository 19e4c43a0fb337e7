"""The thing audited: a model attached to its data, domains and groups."""
