"""The steps that run in worker processes. The parent imports none of them: it knows only `measure.messages`."""
