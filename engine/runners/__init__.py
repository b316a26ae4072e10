"""The three ways to run a model: the paged pipeline, the general path and embeddings."""
