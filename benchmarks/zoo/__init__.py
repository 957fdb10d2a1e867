"""Models as people ship them, with real inputs."""
