"""Drawing grammars and their pairs under constraints."""
