"""Webhooks: checks of incoming pipelines, and outgoing deliveries."""
