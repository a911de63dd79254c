"""Samples, recordings, references, losses and ε."""
