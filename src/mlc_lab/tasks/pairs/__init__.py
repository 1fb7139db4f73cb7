"""Fixed splits: SCAN, COGS and users' tables."""
