"""Drawings on axes. Nothing here computes a result or saves a file."""
