"""Takes jobs from the queues."""
