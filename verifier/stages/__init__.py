"""What is particular to each stage. Each makes a `Subject` of a sample, for `localise`."""
