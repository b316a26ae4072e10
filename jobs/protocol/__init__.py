"""From a row to a Request, and from a Result to the row's line in the results."""
