"""Changes that make one deployment of another."""
