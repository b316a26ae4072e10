"""Loading one stage's weights, and swapping its modules for batchline's kernels."""
