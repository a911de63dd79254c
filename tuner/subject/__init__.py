"""What is tuned. `protocol` says what a subject gives, and `kinds` lists the subjects that there are.

Only those two are light enough for the parent process. Subjects themselves are made inside jobs.
"""
