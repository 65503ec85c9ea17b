"""Requests, responses, errors, limits and input conversion. Imports nothing compiled."""
