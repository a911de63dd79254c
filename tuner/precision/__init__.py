"""Precision regions: list them, do once what all routes share, and write the model that a route asks for.

`region` alone is light enough for the parent process.
"""
