"""Confines and supervises a command, and defines what crosses the sandbox's wall."""
