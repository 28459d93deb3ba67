"""Series in a table, as windows of their history and of the values that follow."""
