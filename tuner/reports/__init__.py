"""Ways to show a sweep. Each is a function of the cache alone, and loads none of the user's code."""
