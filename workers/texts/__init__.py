"""Give planners the tokenizers that they measure texts with."""
