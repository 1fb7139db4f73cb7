"""The one rule: whatever decides an answer is part of its identity, and only like is pooled.

An answer is decided by its learner (a model's `identity` in `run.json`), by the code that ran it
(`code_of`), and by the episodes and settings. Everything here reads those records.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import as_first_recorded, lineage
from mlc_lab.evaluation.kinds import task_of
from mlc_lab.evaluation.summaries import model_of, seed_groups
from mlc_lab.evaluation.tables import Record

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
    """Of two models that are labelled as different seeds of one."""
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
    """Before a run of the `named` models. What is not certain to be wrong gets a warning."""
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
    """For each model whose seeds do not look like seeds, why."""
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
    """What the seeds of one model share."""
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
