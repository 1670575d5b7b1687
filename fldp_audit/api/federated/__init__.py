"""A study across separate processes: a site's side, a coordinator's, and both on one machine."""
