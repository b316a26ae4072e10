"""Requests in, tokens out: the scheduler, the paged cache, sampling and the pipeline."""
