"""Who is protected, by which mechanism, at what cost. Everything here is public."""
