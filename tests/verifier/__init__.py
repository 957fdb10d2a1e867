"""Tests of the verifier, on real runtimes."""
