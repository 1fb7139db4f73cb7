"""Rules, grammars and parse trees."""
