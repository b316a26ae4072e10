"""Time the ways in which a back end can compute, on the device itself, and remember the fastest."""
