"""The service, on SQLite and a folder, or with `--fleet` on PostgreSQL and S3."""
