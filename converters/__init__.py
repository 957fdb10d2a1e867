"""Runs frameworks and runtimes in child processes. Knows nothing of reports."""
