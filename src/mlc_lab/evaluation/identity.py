"""What a result's models are: when two are the same or seeds of one, and what they trained on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import as_first_recorded, lineage
from mlc_lab.core.episodes import Episode, Example
from mlc_lab.core.task import IN_DISTRIBUTION, IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.evaluation.kinds import task_of
from mlc_lab.evaluation.summaries import Summary, model_of, seed_groups
from mlc_lab.evaluation.tables import Record
from mlc_lab.tasks.colours.benchmark import shipped_file, training_keys
from mlc_lab.tasks.colours.structure import covered
from mlc_lab.tasks.datasets import is_benchmark, load_split, open_split
from mlc_lab.tasks.mixtures import Component, whole_distribution

# The one rule: whatever decides an answer is part of its identity, and only like is pooled.
#
# An answer is decided by its learner (a model's `identity` in `run.json`), by the code that ran it
# (`code_of`), and by the episodes and settings. Everything here reads those records.

COMPUTED_BY = "computed_by"
"""In the record of a model whose answers a later run has kept, if that run had other code."""
EPISODE_WARNINGS = "episode_warnings"
_VARY_BETWEEN_SEEDS = ("class", "object", "files_sha256", "seed")


def code_of(run: Record, label: str) -> dict[str, str]:
    """Give the version and the hash of the mlc-lab that ran a model. 1.0.0 kept no hash."""
    model, code = run["models"].get(label, {}), {"mlc-lab": run["versions"]["mlc-lab"]}
    code |= {"code_sha256": run["code_sha256"]} if "code_sha256" in run else {}
    kept = model.get(COMPUTED_BY) or code
    return {key: kept[key] for key in ("mlc-lab", "code_sha256") if key in kept}


def describe_code(code: Mapping[str, str]) -> str:
    """
    >>> describe_code({"mlc-lab": "1.1.0", "code_sha256": "0123456789"})
    'mlc-lab 1.1.0, code 01234567'
    """
    parts = (
        f"code {v[:8]}" if name == "code_sha256" else f"{name} {v}" for name, v in code.items()
    )
    return ", ".join(parts)


def is_users_code(model: Record) -> bool:
    """Tell whether a user's class gave its answers. No hash can show that this is unchanged."""
    return not model["identity"].keys().isdisjoint(("class", "object", "architecture_sha256"))


def is_users_task(run: Record) -> bool:
    return not (task_of(run) or {}).keys().isdisjoint(("sha256", "object"))


def may_have_changed(run: Record, label: str) -> bool:
    """Tell whether a model's stored rows depend on a user's code: its own, or the task's."""
    return is_users_task(run) or is_users_code(run["models"][label])


def why_not_seeds(one: Record, other: Record) -> str | None:
    """Say why two models that are labelled as seeds of one are not, if they are not."""
    if _is_checkpoint(one) and one["identity"] == other["identity"]:
        return "are the same checkpoint"
    if _is_checkpoint(one) != _is_checkpoint(other):
        return "are a checkpoint and another kind of learner"
    kinds = as_first_recorded((_kind(one), _kind(other)))
    keys = sorted(key for key in kinds[0] | kinds[1] if kinds[0].get(key) != kinds[1].get(key))
    if keys:
        return f"differ in {', '.join(keys)}"
    is_one_run = "seed" in one.get("training", {}) and _run_of(one) == _run_of(other)
    return "were trained with the same seed and data" if is_one_run else None


def check_seeds(run: Record, named: Record) -> None:
    """Refuse `named` models that are labelled as seeds of one model, and certainly are not."""
    models = run["models"]
    for label in models:
        if model_of(label) != label and model_of(label) in models:
            raise UserError(
                f"{label!r} is a seed of {model_of(label)!r}, which is also a model's own label. "
                "Give that one a seed too, or another name."
            )
    for _, a, b in _pairs_of_seeds(models):
        if a not in named and b not in named:
            continue
        reason = why_not_seeds(models[a], models[b])
        if reason and (_is_checkpoint(models[a]) or _is_checkpoint(models[b])):
            raise UserError(
                f"{a!r} and {b!r} {reason}, so they are not two seeds of one model. "
                "Give each a name of its own, without @."
            )
        if (a in named) != (b in named) and code_of(run, a) != code_of(run, b):
            earlier = b if a in named else a
            raise UserError(
                f"The folder's seed {earlier!r} was answered by other code "
                f"({describe_code(code_of(run, earlier))}), and cannot be pooled with new answers. "
                "Add it to --models, or choose another --out-dir."
            )


def seed_warnings(models: Record) -> dict[str, str]:
    """Say why, for each model whose seeds do not look like seeds."""
    warnings: dict[str, dict[str, str]] = {}
    for model, a, b in _pairs_of_seeds(models):
        reason, identity = why_not_seeds(models[a], models[b]), models[a]["identity"]
        if identity == models[b]["identity"] and "object" not in identity:
            reason = reason or "have the same code, files and settings"
        if identity.get("class") != models[b]["identity"].get("class"):
            reason = reason or "are different classes"
        if reason:
            warnings.setdefault(model, {}).setdefault(reason, f"{a} and {b} {reason}")
    return {
        model: f"{'; '.join(own.values())}, yet are pooled as its seeds"
        for model, own in warnings.items()
    }


def _pairs_of_seeds(models: Record) -> Iterator[tuple[str, str, str]]:
    for model, seeds in seed_groups(models).items():
        yield from ((model, a, b) for a, b in combinations(seeds, 2))


def _is_checkpoint(model: Record) -> bool:
    return "checkpoint" in model


def _kind(model: Record) -> dict[str, Any]:
    """Give the parts of a model's record that all its seeds must share."""
    kind = {k: v for k, v in model["identity"].items() if k not in _VARY_BETWEEN_SEEDS}
    sha256 = kind.pop("sha256", None)
    if not _is_checkpoint(model):
        return kind | {"code": sha256}
    training = model.get("training", {})
    dataset, parts = training.get("dataset_config", {}), training.get("distribution", [{}])
    # Seeds may each have a dataset of their own, if it was drawn in the same way.
    drawn = {
        side: parts[0].get(side) for side in ("support", "query") if parts and side in parts[0]
    }
    return kind | {
        "architecture": model.get("architecture", "").rpartition(":")[2],
        "model_config": model.get("model_config"),
        "train_config": training.get("train_config"),
        "being finished": training.get("finished"),
        "the number of stages": len(lineage(training)),
        "earlier stages": dict(enumerate(run.get("train_config") for run in lineage(training)[1:])),
        "training condition": dataset.get("condition"),
        "training data": training["data_sha256"] if dataset.get("data_dir") == "mixture" else drawn,
    }


def _run_of(model: Record) -> list[tuple[object, object]]:
    return [(run.get("seed"), run.get("data_sha256")) for run in lineage(model.get("training", {}))]


# What the content of episodes tells: copies, a model's training data, and the benchmark's own.


def overlap_warnings(
    episodes: Sequence[Episode], training: Mapping[str, Any], stored: Collection[int]
) -> Iterator[str]:
    """Warn of copies among the episodes, and of those in training (see `stored_episodes`)."""
    is_clustered = episodes[0].drawn_by and not episodes[0].drawn_by.has_supports
    if is_clustered and not (training or stored):
        return
    keys = [episode.content_key() for episode in episodes]
    if (different := len({*keys})) < len(keys) and not is_clustered:
        yield (
            f"only {different} of the {len(keys)} episodes differ, but each copy counts as an "
            "episode, so its interval is too narrow"
        )
    had_benchmark = any(is_benchmark(Path(name), "train") for name in _datasets_of(training))
    further = training_keys() if had_benchmark else ()
    if seen := sum(key in stored or key in further for key in keys):
        yield f"{seen} of the {len(keys)} episodes are from its training split"


def stored_episodes(training: Mapping[str, Any], recorded: Any) -> set[int]:
    """Give the keys of a network's own training episodes, which the benchmark's are not among.

    Checkpoints before release 1.2 lack them. Their datasets are read, if they are still there.
    """
    if recorded is not None:
        return set(recorded.tolist())
    keys = set[int]()
    for name in _datasets_of(training):
        if not is_benchmark(Path(name), "train"):
            with suppress(UserError):
                keys.update(episode.content_key() for episode in load_split(name, "train"))
    return keys


def are_the_benchmarks(episodes: Sequence[Episode]) -> bool:
    """Tell whether these are the benchmark's first test episodes, in any names and order.

    Each has all its queries, or one as in the quick suite. Any other choice could favour a learner.
    """
    first = dict(_benchmark()[: len(episodes)])
    is_quick = all(len(episode.queries) == 1 for episode in episodes)
    for support, queries in map(_without_names, episodes):
        own = first.pop(support, None)
        if own is None or not (is_quick or len(queries) == len(own)) or not queries <= own:
            return False
    return True


def queries_of_the_benchmark() -> int:
    return sum(len(queries) for _, queries in _benchmark())


@cache
def _benchmark() -> list[tuple[object, set[object]]]:
    return [*map(_without_names, open_split(shipped_file("val"), "val"))]


def _without_names(episode: Episode) -> tuple[object, set[object]]:
    """Number the tokens as the support first shows them. All that it lacks get one number."""
    numbers = [
        {token: n for n, token in enumerate(dict.fromkeys(t for tokens in side for t in tokens))}
        for side in zip(*episode.support, strict=True)
    ]

    def numbered(pair: Example) -> object:
        return tuple(tuple(map(own.get, side)) for own, side in zip(numbers, pair, strict=False))

    return tuple(map(numbered, episode.support)), {*map(numbered, episode.queries)}


def _datasets_of(training: Mapping[str, Any]) -> set[str]:
    names = set[str]()
    for run in lineage(training):
        if (name := run.get("dataset_config", {}).get("data_dir", "mixture")) != "mixture":
            names.add(name)
        else:
            # A part of a mixture that is read from files goes by its dataset's name.
            names.update(part["name"].partition(": ")[0] for part in run.get("distribution", ()))
    return names


# Whether a condition lies inside what a model was trained on.


def trained_on(
    models: Mapping[str, Any],
    settings: Mapping[str, Any],
    episodes: Mapping[str, Sequence[Episode]],
) -> dict[str, dict[str, str]]:
    """Tell for each checkpoint and condition of a `run.json` whether training covered it."""
    marks: dict[str, dict[str, str]] = {}
    # Most networks of a report share their training distribution.
    known: dict[str, dict[str, str]] = {}
    for label, model in models.items():
        if "training" in model:
            parts = whole_distribution(model["training"])
            key = repr([{**part, "name": "", "share": 0} for part in parts])
            if key not in known:
                known[key] = {c: mark(parts, settings[c], group) for c, group in episodes.items()}
            marks[label] = known[key]
    for model, seeds in seed_groups(models).items():
        if seeds[1:] and marks.keys() >= {*seeds}:
            found = {c: {marks[seed][c] for seed in seeds} for c in episodes}
            marks[model] = {c: own.pop() if len(own) == 1 else PARTLY for c, own in found.items()}
    return marks


def with_training(
    summaries: Sequence[Summary], marks: Mapping[str, Mapping[str, str]]
) -> list[Summary]:
    return [s._replace(trained_on=marks.get(s.model, {}).get(s.condition)) for s in summaries]


def mark(
    components: Sequence[Component], design: Mapping[str, Any], episodes: Sequence[Episode]
) -> str:
    """Give the value of `trained_on` for one condition and one training distribution.

    `design` is a `Design.record`, unless the episodes came from files.
    """
    if "task" not in design:
        return covered(components, design, episodes)
    if trained := design["task"].get("train_sha256"):
        if {c.get("task", {}).get("train_sha256") for c in components} != {trained}:
            return UNKNOWN
        return YES if IN_DISTRIBUTION in design["parameters"] else NO
    # Only the same code draws the same episodes, and an object in memory has no hash.
    own = [c["parameters"] for c in components if c.get("task") == design["task"]]
    asked, ranges = design["parameters"], design["training_ranges"]
    if "object" in design["task"] or not own:
        return UNKNOWN
    if asked in own:
        return YES
    if any(own) or not all(key in ranges and type(v) in (int, float) for key, v in asked.items()):
        return UNKNOWN
    if all(ranges[key][0] <= value <= ranges[key][1] for key, value in asked.items()):
        return IN_RANGE
    return NO if len(own) == len(components) else UNKNOWN
