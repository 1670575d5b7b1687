"""The games in which values of real rows are read back."""
