"""The command line, metrics, dashboard, examples and packaging."""
