"""What runs inside the sandbox. This is the only code of the service that opens an upload."""
