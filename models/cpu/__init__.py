"""CPU kernels. Numba compiles them for the processor that it finds, once, and caches them on disk.

Every kernel adds up a row's terms in one fixed order, so a row's numbers do not depend on its batch.
"""
