"""`zoo compare`: from variants to runs, and from runs to verdicts. `schedule.py` has the whole course."""
