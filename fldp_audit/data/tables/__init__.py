"""Tables as people save them: from files to cells, and from cells to typed columns."""
