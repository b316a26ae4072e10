"""Write and read the sheets in which people label rows that `review` has drawn."""
