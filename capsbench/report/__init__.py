"""Verdicts and records as tables, figures and pages. Free of torch."""
