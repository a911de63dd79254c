"""The tuning cache: a log of a sweep in JSON Lines, with the engines worth keeping beside it."""
