"""Durable storage: snapshots, the SQLite log and format migrations. Handles bytes and arrays."""
