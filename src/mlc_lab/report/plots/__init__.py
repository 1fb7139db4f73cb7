"""Drawing on given axes. Nothing here computes or saves."""
