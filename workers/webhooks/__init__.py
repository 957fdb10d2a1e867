"""The jobs that fetch CI artifacts, post commit statuses and send outgoing webhooks."""
