"""Imports what `mlc-report`'s workers need. Only their fork server imports this module."""

import gc
from importlib import import_module

# Modules hold no garbage, so a search of them only delays the start, each fork and the end.
gc.disable()
for name in ("experiments", "models.checkpoints", "training.trainer", "reporting.page"):
    import_module(f"mlc_lab.{name}")
gc.freeze()
gc.enable()
