"""The inputs that engines are checked and timed on, and their references."""
