"""Entropic optimal transport: a memory-bound reduction."""
