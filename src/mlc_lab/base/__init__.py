"""Plumbing that every other package may use."""
