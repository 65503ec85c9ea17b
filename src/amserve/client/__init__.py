"""`Database` and `Channel`, over an embedded engine or a connection. Imports nothing compiled."""
