"""Text, numbers, figures and documents for people."""
