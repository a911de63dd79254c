"""The names in a recording's folder. docs/recordings.md describes the format."""

FORMAT = "tuner-recording"
FORMAT_VERSION = 1

HEADER = "recording.json"
MODELS = "models.jsonl"
"""A line for each model that the program opened, and another once it has called it."""
REQUESTS = "requests"
"""A file for each request, with a line for each call. Its name is random, so the first few are a fair sample."""
TENSORS = "tensors"
"""A .npy file for each input that is no earlier output, named by its hash."""
OWN_MODELS = "models"
"""The models that the program opened from memory, and any that the user puts here."""
PROBLEMS = "problems.txt"
"""A line for each reason why some calls could not be kept."""
USAGE = "usage"
"""The lock and the running totals that the program's processes share."""

FOLDER_VARIABLE = "TUNER_RECORDING"
"""Tells the program's processes where to record."""
