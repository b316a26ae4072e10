"""Loading a checkpoint, cutting it into stages, tokenising, and the kernels."""
