"""Fast paths, each equal to a plain path up to rounding. Private names of torch are used only here."""
