"""Obligations and findings, the verdict that follows from them, and the report's rows."""
