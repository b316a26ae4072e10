"""From a row to a Request, and from a Result to the row's line in the results.

A row is written in a dialect (`native` or `openai`), and calls an endpoint (completions, chat, embeddings and so on).
`rows.parse_row` is the way in, and `replies` the way out.
"""
