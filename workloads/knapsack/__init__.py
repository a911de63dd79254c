"""The 0/1 knapsack: a sequential loop over one long row."""
