"""The edits that make operators compute in a narrower type. Every original tensor keeps its name and its type."""
