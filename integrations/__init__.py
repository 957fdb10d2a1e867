"""GitHub, GitLab and outgoing webhooks."""
