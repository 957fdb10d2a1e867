"""Our own logic, with no runtime and no child process. Each test takes milliseconds."""
