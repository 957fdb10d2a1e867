"""The worker's side of a run and of a sweep's part: claim it, start it in the sandbox, store its results."""
