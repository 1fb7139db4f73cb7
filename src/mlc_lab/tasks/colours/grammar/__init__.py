"""Rules and grammars, their prior, and the search for those that fit a support."""
