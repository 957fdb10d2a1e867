"""Turns the store's rows into what both the API and the dashboard show."""
