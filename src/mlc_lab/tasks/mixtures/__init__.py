"""Weighted mixes of conditions and datasets, to train on."""
