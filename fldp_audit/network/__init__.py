"""A federation of separate machines: who takes part, and what they say. Nothing here can reach a row."""
