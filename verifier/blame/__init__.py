"""The search for the ops at fault, and the matching of two graphs."""
