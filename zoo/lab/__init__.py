"""Tools for trying an idea: checks for silent faults, and comparisons over seeds."""
