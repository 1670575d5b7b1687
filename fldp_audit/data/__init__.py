"""Reading data, dealing it to clients, and turning it into model input without leaking."""
