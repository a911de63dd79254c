"""Recordings of what a program sends through ONNX Runtime: making them, and reading them.

`hooks`, `recorder`, `writer` and `layout` run inside the user's program. They import each other by relative names, and
otherwise only NumPy and the standard library of Python 3.8.
"""
