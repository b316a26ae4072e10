"""Attend causally over a paged KV cache. The cache is [slots, keys and values, KV heads, head size]."""
