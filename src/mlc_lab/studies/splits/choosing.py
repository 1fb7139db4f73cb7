"""Which splits a study runs on, given its config and the flags."""

from dataclasses import replace
from typing import Any

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.studies.splits.recipes import SplitsConfig
from mlc_lab.studies.study import Request
from mlc_lab.tasks.pairs.fixed_splits import (
    FILES,
    GENERATED,
    OWN,
    FixedSplit,
    load_fixed_split,
    read_fixed_split,
)


def choose_splits(
    config: SplitsConfig, request: Request
) -> tuple[dict[str, FixedSplit], list[str]]:
    """The splits by name, and those that are left out for want of their files."""
    _check(config, request)
    if request.train and request.test:
        found = {OWN: read_fixed_split(OWN, request.train, request.test)}
        return {OWN: _ready(found[OWN], config)}, []
    names = dict.fromkeys(request.splits or config.splits)
    loaded = {name: load_fixed_split(name, request.data) for name in names}
    left_out = [name for name, split in loaded.items() if split is None]
    if left_out and (request.splits or len(left_out) == len(loaded)):
        raise UserError(
            f"The split {left_out[0]} is read from files. Give --data a folder that holds "
            f"{', '.join(FILES[left_out[0]])}."
        )
    return {name: _ready(split, config) for name, split in loaded.items() if split}, left_out


def _check(config: SplitsConfig, request: Request) -> None:
    known = [*GENERATED, *FILES, OWN]
    for name in sorted(config.by_split.keys() - set(known)):
        raise UserError(f"by_split has {name!r}, which is no split. {suggest(name, known)}")
    if bool(request.train) != bool(request.test):
        raise UserError("--train and --test go together. Give both.")
    if request.train and (request.splits or request.data):
        raise UserError("--train and --test take the place of --splits and --data. Drop those.")
    if request.data and not any((request.data / files[0]).exists() for files in FILES.values()):
        raise UserError(
            f"--data {request.data} holds neither {FILES['mcd1'][0]} nor {FILES['cogs'][0]}. "
            "Name the folder above scan/ and cogs/."
        )


def _ready(split: FixedSplit, config: SplitsConfig) -> FixedSplit:
    if most := config.most_pairs:
        rng = stream(0, "most pairs")
        parts = {"train": split.train, "test": split.test, "held_out": split.held_out}
        fewer: dict[str, Any] = {k: rng.sample(v, min(most, len(v))) for k, v in parts.items()}
        split = replace(split, **fewer)
    if config.dev_share:
        split = split.cutting_dev(config.dev_share)
    return split.holding_out(config.held_out_pairs)
