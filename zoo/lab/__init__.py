"""Tools for trying an idea: checks for silent faults, probes, comparisons and evaluation."""
