"""Study configs, built in or a user's, and the kind of study that each describes."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import merged, read_config, validate
from mlc_lab.studies.study import Study, StudyConfig

_FOLDER = "configs/studies"
# By name, since they import torch and `--list` should not wait for that.
_KINDS = {
    "episodes": "mlc_lab.studies.episodes.study:EpisodesStudy",
    "open_ended": "mlc_lab.studies.open_ended:OpenEndedStudy",
    "splits": "mlc_lab.studies.splits.study:SplitsStudy",
    "support": "mlc_lab.studies.support.study:SupportStudy",
    "transfer": "mlc_lab.studies.transfer:TransferStudy",
}


def built_in() -> dict[str, str]:
    """What each is about, by name."""
    files = sorted((paths.shipped_root() / _FOLDER).glob("*.json"))
    return {file.stem: read_config(file).get("about", "") for file in files}


def read_study(
    name: str | Path, *, quick: bool = False, changes: Mapping[str, Any] | None = None
) -> tuple[type[Study], StudyConfig]:
    path = _find(name)
    source, values = paths.portable(path), read_config(path)
    kind = str(values.get("kind"))
    if kind not in _KINDS:
        raise UserError(f"{source}: 'kind' is {values.get('kind')!r}. {suggest(kind, _KINDS)}")
    study: type[Study] = resolve_name(_KINDS[kind])
    config = validate(study.Config, values, source)
    if quick and not config.when_quick():
        raise UserError(f"{source} has no 'quick' settings. Add them, or drop --quick.")
    # Beside a smoke run's numbers, published ones and notes on scale would only mislead.
    smaller = {"published": [], "notes": [], **config.when_quick()} if quick else {}
    values = merged(values, smaller, changes or {})
    config = validate(study.Config, values, source)
    with naming(source):
        config = config.resolved()
    named = {"baseline": [config.baseline], "baselines": chain(*config.baselines.items())}
    for key, arms in named.items():
        for arm in arms:
            if arm is not None and arm not in config.arms:
                raise UserError(
                    f"{source}: {key!r} has {arm!r}, which is no arm. {suggest(arm, config.arms)}"
                )
    return study, config


def as_begun(name: str | Path, recorded: Mapping[str, Any]) -> Path | None:
    """Release 1.0's config of a built-in study, if a folder recorded that and not today's."""
    path, folder = _find(name), paths.shipped_root() / _FOLDER
    earlier = folder / "1.0" / path.name
    if path.resolve().parent != folder.resolve() or not earlier.is_file():
        return None
    return earlier if recorded.get("recipe") == read_config(earlier)["recipe"] else None


def _find(name: str | Path) -> Path:
    # Files only: a folder of results may well have its study's name.
    for candidate in (name, f"{name}.json"):
        if (path := paths.find(candidate, _FOLDER)) and path.is_file():
            return path
    raise UserError(f"There is no study or config file {name}. {suggest(str(name), built_in())}")
