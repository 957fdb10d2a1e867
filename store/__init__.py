"""Tables, files and the queues."""
