"""Auditing somebody else's client update or aggregation, given as a function."""
