"""The CI gate: route files, and checking that what they record still holds."""
