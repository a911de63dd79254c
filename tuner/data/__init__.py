"""Samples, references, losses and ε."""
