"""How much must be built in, or shown, before a network composes: a study and its networks."""
