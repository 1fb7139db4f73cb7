"""The defaults that the commands and `mlc_lab.experiments` share.

This file imports nothing, so that `--help` can read it at once.
"""

EPISODES = 100
"""In each probe, each cell of a sweep, and each condition of an inspection."""
SUITE_EPISODES = 50
VARIANTS = 3
NAMINGS = 100
INSPECTED_QUERIES = 5
THRESHOLD = 0.9
FAILURES = 3
QUICK_EPISODES = 20
DETERMINED, ALL = "determined", "all"
"""The queries that a report's numbers can be on. The first is the default."""
STORED_DIGITS = 6
"""Of a share that is later printed as 12.3%. From four, one in twenty would round the wrong way."""
