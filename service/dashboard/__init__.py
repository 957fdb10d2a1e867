"""The server-rendered pages, with their templates and static files."""
