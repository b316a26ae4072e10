"""From saved parts to the user's output: merging, export, delivery and reuse."""
