"""The search for a model that passes."""
