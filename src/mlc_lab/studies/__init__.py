"""Comparisons of training methods: arms and seeds from a config, with one set of statistics."""
