"""An evaluation: learners meet episodes, and a result folder fills piece by piece."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlc_lab.base.provenance import package_versions
from mlc_lab.data.datasets import content_hash
from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.result_folder import ResultFolder
from mlc_lab.evidence.scoring import Scorable, as_seen_by, score
from mlc_lab.evidence.tables import Summary, prediction_rows

_EPISODES_PER_PIECE = 20


@dataclass(frozen=True)
class Entrant:
    """A learner as a result knows it."""

    label: str
    learner: Scorable
    identity: Mapping[str, str]
    """What its answers depend on. Stored answers are reused only while this stays the same."""
    details: Mapping[str, Any] = field(default_factory=dict)


def evaluate(
    entrants: Sequence[Entrant],
    episodes: Mapping[Condition, Sequence[Episode]],
    out_dir: Path,
    *,
    seed: int,
    command: Sequence[str] = (),
    overwrite: bool = False,
) -> list[Summary]:
    """Score what `out_dir` still lacks, and summarise all that it then holds."""
    (experiment,) = {condition.experiment for condition in episodes}
    caps = {condition: condition.cap_for(group) for condition, group in episodes.items()}
    # Every unknown token is found before the first answer is computed.
    spelt = [
        (entrant, condition, as_seen_by(entrant.learner, group, entrant.label))
        for entrant in entrants
        for condition, group in episodes.items()
    ]
    run = {
        "command": list(command),
        "experiment": experiment,
        "seed": seed,
        "settings": {
            condition.label: {
                "episodes": len(group),
                "data_sha256": content_hash(group),
                "decoder_cap": caps[condition],
            }
            for condition, group in episodes.items()
        },
        "models": {e.label: {"identity": dict(e.identity), **e.details} for e in entrants},
        "versions": package_versions(),
    }
    by_label = {condition.label: group for condition, group in episodes.items()}
    with ResultFolder.open(out_dir, run, by_label, overwrite=overwrite) as folder:
        for entrant, condition, group in spelt:
            _score_missing(folder, entrant, condition, group, caps[condition])
        return folder.finish()


def _score_missing(
    folder: ResultFolder, entrant: Entrant, condition: Condition, group: Sequence[Episode], cap: int
) -> None:
    label = entrant.label
    missing = [episode for episode in group if not folder.has(label, condition.label, episode)]
    done = len(group) - len(missing)
    bar = tqdm(
        desc=label, total=len(group), initial=done, unit=" episodes", leave=False, disable=None
    )
    with bar:
        for start in range(0, len(missing), _EPISODES_PER_PIECE):
            piece = missing[start : start + _EPISODES_PER_PIECE]
            scored = zip(piece, score(entrant.learner, piece, cap), strict=True)
            folder.add([row for pair in scored for row in prediction_rows(label, condition, *pair)])
            bar.update(len(piece))
