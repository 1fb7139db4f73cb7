"""The commands: arguments in, library calls, a table out."""
