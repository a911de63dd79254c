"""Fusions for a decoder's rotary embeddings, attention and RMS norms. Each gives the same result for every input.

The libraries' rewriters write `GroupQueryAttention`, which puts a length in the place of the mask: that is wrong for
left padding, and refuses a batch of prompts on a cache. So these never read or replace a mask or a position.
"""
