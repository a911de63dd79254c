"""How far an engine's outputs stray from the references, and whether that passes."""
