"""What the API and the workers share: settings, tables, files and the queues."""
