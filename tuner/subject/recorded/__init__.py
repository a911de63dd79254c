"""A recorded program. `program` is the subject, and each of its models is a `part`."""
