"""The built-in probes and sweeps. Users edit them in the commands' files, which are thus data."""

from collections.abc import Mapping, Sequence
from importlib import import_module


def built_in_probes() -> Sequence[object]:
    probes: Sequence[object] = import_module("mlc_lab.scripts.eval.battery").PROBES
    return probes


def built_in_sweeps() -> Mapping[str, object]:
    sweeps: Mapping[str, object] = import_module("mlc_lab.scripts.eval.sweep").SWEEPS
    return sweeps
