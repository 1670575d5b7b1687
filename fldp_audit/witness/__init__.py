"""Checks of the run that takes place, by code that shares nothing with the fast path."""
