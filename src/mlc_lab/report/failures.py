"""Wrong answers to browse, as plain data for the page's script."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.defaults import ALL, DETERMINED
from mlc_lab.evaluation.episode_scores import by_model_and_condition, model_of
from mlc_lab.evaluation.tables import Frame, Row
from mlc_lab.report.plots.palette import mark_of, token_styles
from mlc_lab.tasks.sampled_family import STEPS

_LONGEST_REPLY = 2000


class Failures:
    def __init__(self, per_condition: int) -> None:
        self._per_condition = per_condition
        self._cases: list[dict[str, Any]] = []
        # The cells of a sweep share their supports, which the page then holds once.
        self._supports: dict[tuple[Any, ...], int] = {}
        self._colours: set[str] = set()
        self._tests: set[tuple[str, str, str, str]] = set()

    def add(
        self,
        title: str,
        episodes: Mapping[str, Sequence[Episode]],
        rows: Frame,
        models: Collection[str],
        has_steps: bool = False,
    ) -> None:
        for model, conditions in by_model_and_condition(rows).items():
            for condition, own in conditions.items() if model in models else ():
                by_id = {episode.id: episode for episode in episodes[condition]}
                for row in self._choose(own):
                    self._add(title, by_id[row["episode"]], row, has_steps)

    def has(self, model: str, title: str, condition: str, queries: str) -> bool:
        return (model_of(model), title, condition, queries) in self._tests

    def as_data(self) -> dict[str, Any]:
        tokens = token_styles(self._colours)
        return {
            "cases": self._cases,
            "supports": list(self._supports),
            "tokens": list(tokens.items()),
        }

    def _choose(self, rows: Frame) -> list[Row]:
        """Determined queries first, and then as many kinds of error and episodes as can be."""
        wrong = rows[~rows["correct"]]
        # The page's script reads these as their file has them.
        as_text = wrong["determined"].astype("Int64").astype("str").fillna("")
        waiting: list[Any] = wrong.assign(determined=as_text).to_dict("records")
        chosen: list[Row] = []

        def likeness(row: Row) -> tuple[object, ...]:
            repeats = (sum(row[k] == c[k] for c in chosen) for k in ("error_type", "episode"))
            return row["determined"] != "1", *repeats

        while waiting and len(chosen) < self._per_condition:
            places = range(len(waiting))
            chosen.append(waiting.pop(min(places, key=lambda place: likeness(waiting[place]))))
        return chosen

    def _add(self, title: str, episode: Episode, row: Row, has_steps: bool) -> None:
        support = tuple((" ".join(pair.input), " ".join(pair.output)) for pair in episode.support)
        rules = tuple(map(str, episode.grammar.rules)) if episode.grammar else ()
        typed = {" ".join(q.input).casefold(): q.input for q in episode.queries}
        steps = episode.parse_steps(typed[row["input"].casefold()])
        parse = [(depth, " ".join(span), " ".join(output)) for depth, span, output in steps]
        if has_steps and row[STEPS]:
            parse = json.loads(row[STEPS])
        self._colours.update(episode.colours(), f"{row['target']} {row['prediction']}".split())
        self._colours.update(colour for *_, output in parse for colour in output.split())
        for queries in (ALL,) if row["determined"] == "0" else (ALL, DETERMINED):
            self._tests.add((model_of(row["model"]), title, row["condition"], queries))
        keys = ("condition", "episode", "input", "target", "prediction", "status", "determined")
        self._cases.append(
            {
                **{key: row[key] for key in keys},
                "model": model_of(row["model"]),
                "label": row["model"],
                "mark": mark_of(row["model"]),
                "test": title,
                "error": row["error_type"] or "other",
                "reply": row["reply"][-_LONGEST_REPLY:],
                "support": self._supports.setdefault((support, rules), len(self._supports)),
                "parse": parse,
            }
        )
