"""What is tuned. `protocol` says what a subject gives, and `kinds` lists the subjects that there are.

Only those two and `recorded.pace` are light enough for the parent process. Subjects are made inside jobs.
"""
