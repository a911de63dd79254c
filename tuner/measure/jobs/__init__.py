"""The steps that run in worker processes. `messages` is the only module here that the parent imports."""
