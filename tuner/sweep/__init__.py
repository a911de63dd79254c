"""Search, choose and deliver. Start at `pipeline.py`, which lists the steps. The rules that choose are in `rules/`."""
