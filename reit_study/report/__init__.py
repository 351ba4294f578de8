"""Tables, plots, verdicts and pages."""
