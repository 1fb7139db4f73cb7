"""How much must be built in, or shown, before a network composes: the networks of that study."""
