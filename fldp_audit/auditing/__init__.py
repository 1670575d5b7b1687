"""The referee, who runs the games, alone knows the truth, and holds the scores against the claim."""
