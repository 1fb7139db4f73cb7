"""Probes and sweeps, from what users write to episodes."""
