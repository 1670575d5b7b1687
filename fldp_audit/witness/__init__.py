"""Checks of the run that takes place, by code that is written apart from the training."""
