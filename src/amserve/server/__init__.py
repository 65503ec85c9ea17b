"""The server around the engine: listeners, admission control, authentication and metrics."""
