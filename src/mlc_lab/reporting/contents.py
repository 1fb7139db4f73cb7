"""What a report says: its verdicts, tables, failures and words, before any of it is drawn."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any, TypeAlias

import numpy as np
from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import VALIDATION
from mlc_lab.evaluation.identity import seed_warnings
from mlc_lab.evaluation.kinds import ALL, DETERMINED, Kind
from mlc_lab.evaluation.results import Result, is_inspection
from mlc_lab.evaluation.scoring import is_reference
from mlc_lab.evaluation.summaries import groups_of, model_of, seed_groups
from mlc_lab.evaluation.tables import Frame, Record, records
from mlc_lab.reporting import mechanism
from mlc_lab.reporting.chapters import (
    Chapter,
    JudgedScore,
    chapter_of,
    episode_warnings,
    is_standard,
    ordinary_conditions,
)
from mlc_lab.reporting.mechanism import Inspection
from mlc_lab.reporting.plots import mark_of, token_styles
from mlc_lab.reporting.profile import Profile, profile_of
from mlc_lab.reporting.sections import Answers, Labels, group_into_sections, load
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.family import STEPS
from mlc_lab.tasks.mixtures import whole_distribution

# Wrong answers to browse, as plain data for the page's script.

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
        is_wrong = ~rows["correct"] & rows["model"].isin([*models])
        wrong = rows.loc[is_wrong, ["model", "condition", "episode", "determined", "error_type"]]
        ranks = [~wrong["determined"].to_numpy(bool, na_value=False)]
        ranks += [wrong[key].factorize()[0] for key in ("error_type", "episode")]
        groups = groups_of(wrong).values()
        chosen = [own[at] for own in groups for at in self._choose(*(r[own] for r in ranks))]
        by_id = {(c, episode.id): episode for c, group in episodes.items() for episode in group}
        shown = rows.loc[wrong.index[chosen]]
        # The page's script reads these as their file has them.
        flags = shown["determined"].astype("Int64").astype("str").fillna("")
        for row in records(shown.assign(determined=flags)):
            self._add(title, by_id[row["condition"], row["episode"]], row, has_steps)

    def has(self, model: str, title: str, condition: str, queries: str) -> bool:
        return (model_of(model), title, condition, queries) in self._tests

    def as_data(self) -> dict[str, Any]:
        tokens = token_styles(self._colours)
        return {
            "cases": self._cases,
            "supports": list(self._supports),
            "tokens": list(tokens.items()),
        }

    def _choose(self, is_undetermined: Any, errors: Any, episodes: Any) -> list[int]:
        """Take determined queries first, and then as many kinds of error and episodes as can be."""
        chosen: list[int] = []
        for _ in range(min(self._per_condition, len(errors))):
            repeats = [(own[:, None] == own[chosen]).sum(1) for own in (episodes, errors)]
            is_taken = np.isin(np.arange(len(errors)), chosen)
            chosen.append(int(np.lexsort([*repeats, is_undetermined, is_taken])[0]))
        return chosen

    def _add(self, title: str, episode: Episode, row: Record, has_steps: bool) -> None:
        support = tuple((" ".join(pair.input), " ".join(pair.output)) for pair in episode.support)
        rules = tuple(map(str, episode.grammar.rules)) if episode.grammar else ()
        # A row may have the learner's spelling of the query, in another case.
        typed = {" ".join(q.input): q.input for q in episode.queries}
        folded = {text.casefold(): words for text, words in typed.items()}
        steps = episode.parse_steps(typed.get(row["input"]) or folded[row["input"].casefold()])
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


# The contents

# A chapter with one of these as its anchor would take that element's place in the page's script.
_IDS_OF_THE_PAGE = (
    *("verdicts", "failures", "learners", "data", "case", "position", "previous", "next"),
    *("pick-model", "pick-test", "pick-condition", "pick-error"),
    *("profile", "edges", "choices", "terms", "sources"),
)

Part: TypeAlias = Chapter | Inspection | Profile


@dataclass(frozen=True)
class Contents:
    threshold: float
    learners: Sequence[str]
    models: Mapping[str, Mapping[str, Any]]
    """What `run.json` says of each label, those of the controls too."""
    results: Sequence[Result]
    inspections: Sequence[Inspection]
    failures: Failures
    incomplete: Sequence[tuple[str, str]]
    """Each model that has not finished an experiment, with its name."""
    warnings: Sequence[str]
    queries: str = DETERMINED
    chapters: Sequence[Chapter] = ()
    profiles: Sequence[Profile] = ()
    """One for each task."""
    other: "Contents | None" = None
    """The same on the other choice of queries, unless nothing tells them apart."""

    def baselines(self, chapter: Chapter) -> dict[str, JudgedScore]:
        """Each model's outcome in the largest validation of that chapter's task that has it."""
        own = [c for c in self.chapters if c.section.task == chapter.section.task]
        validations = [c for c in own if c.section.kind is Kind.BENCHMARK]
        validations.sort(key=lambda c: c.section.run["settings"][VALIDATION]["episodes"])
        return {m: own for c in validations for m, own in c.tests[0].outcomes.items()}


def gather(
    results: Sequence[Result],
    threshold: float,
    failures: int,
    left_out: Sequence[str] = (),
    queries: str = DETERMINED,
    on_part: Callable[[Part, bool], None] = lambda *_: None,
) -> Contents:
    """`on_part` gets each part as soon as it is made, and whether it is on the chosen queries."""
    labels, browsed, names = Labels(results), Failures(failures), set(_IDS_OF_THE_PAGE)
    named = [label for label in labels.models if not is_reference(label)]
    named = named or list(labels.models)
    learners = list(seed_groups(named))
    inspected = group_into_sections(list(filter(is_inspection, results)))
    merged = [
        mechanism.merge(section.results, labels, section.title, _claim_name(section.title, names))
        for section in inspected
    ]
    inspections = [inspection for inspection in merged if inspection.accuracies]
    for inspection in inspections:
        on_part(inspection, True)
    answered: dict[str, Answers] = {}
    sections = group_into_sections([result for result in results if not is_inspection(result)])
    for section in tqdm(sections, "Reading", leave=False, disable=None):
        episodes, rows = load(section, labels)
        if len(rows):
            answered[_claim_name(section.title, names)] = Answers(section, labels, episodes, rows)
            has_steps = all(STEPS in r.run.get("columns", ()) for r in section.results)
            browsed.add(section.title, episodes, rows, named, has_steps)
    if not answered and not inspections:
        raise UserError("No model has finished in these folders. Run their commands again.")
    incomplete = [
        (labels.of(result, label), result.run["experiment"])
        for result in results
        for label in result.run.get("incomplete", ())
    ]
    warnings = [*left_out, *labels.warnings]
    warnings += [f"{model}: {said}." for model, said in seed_warnings(labels.models).items()]
    warnings += [
        f"{model}, in {section.title}: {said}."
        for section in (*sections, *inspected)
        for model, said in episode_warnings(section, labels)
    ]
    shared = Contents(
        threshold, learners, labels.models, results, inspections, browsed, incomplete, warnings
    )
    is_known = any(answers.judged_on(DETERMINED) != ALL for answers in answered.values())
    choices = dict.fromkeys([queries, DETERMINED, ALL] if is_known else [ALL])
    ordinary = ordinary_conditions(list(answered.values()))

    def judged(own: str, is_chosen: bool) -> Contents:
        made, profiles, taken = dict[str, Chapter](), list[Profile](), names - {"profile"}
        # The smallest come first, so that their figures are drawn while the largest are judged.
        order = sorted(answered, key=lambda name: len(answered[name].rows))
        for name in tqdm(order, "Verdicts", leave=False, disable=None):
            made[name] = chapter_of(answered[name], name, ordinary, learners, own, threshold)
            on_part(made[name], is_chosen)
        chapters, by_task = [made[name] for name in answered], defaultdict(list)
        for chapter in chapters:
            by_task[repr(chapter.section.task)].append(chapter)
        for of_task in by_task.values():
            name = _claim_name("profile", taken)
            profiles.append(profile_of(of_task, name, learners, own, threshold))
            on_part(profiles[-1], is_chosen)
        return replace(shared, queries=own, chapters=chapters, profiles=profiles)

    chosen, *other = (judged(own, not place) for place, own in enumerate(choices))
    return replace(chosen, other=other[0] if other else None)


def _claim_name(title: str, taken: set[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9-]+", "_", title).strip("_").lower() or "sweep"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


# What the page says in words: of each learner, of each test, and of how it was made.

_ARCHITECTURES = {
    "mlc_transformer": "An encoder-decoder Transformer",
    "mlc_lstm": "An LSTM",
    "mlc_relational": "A Transformer that is invariant to renaming",
    "mlc_decoder": "A decoder-only Transformer",
    "mlc_recursive": "A network with recursion built in, which was developed on other episodes of "
    "these tests",
    "hf:": "A pretrained language model",
}
_TRAINING = {
    **dict.fromkeys((BENCHMARK, "default"), "the benchmark's grammars"),
    "wide prior": "a wide prior over shapes of rule",
}


def answers_to_the_title(profile: Profile) -> dict[str, list[str]]:
    """Sort the learners under a few short answers."""
    groups = defaultdict(list)
    for model in profile.learners:
        like_training, *abilities = (own.verdict for own in profile.standings[model])
        others = {*abilities, *profile.other_verdicts[model]}
        if like_training == "fails":
            answer = f"Fails even on {profile.like_training}"
        elif "fails" in others:
            answer = {
                "holds": "Scores well, but fails other tests",
                "unclear": f"Is unclear on {profile.like_training}, and fails other tests",
            }.get(like_training, "Fails some of the tests below")
        elif "unclear" in (like_training, *others):
            answer = "Fails no test, but some are unclear"
        else:
            answer = (
                "Holds on all that was tested"
                if "holds" in others
                else "Not tested beyond the benchmark"
            )
        groups[answer].append(model)
    return dict(groups)


def count_of_failures(profile: Profile, model: str) -> str:
    """Say how many of its tested abilities a learner fails, if it fails any."""
    tested = [own.verdict for own in profile.standings[model] if own.score]
    return f"(fails {tested.count('fails')} of {len(tested)})" if "fails" in tested else ""


def about_learner(learner: str, models: Mapping[str, Record]) -> str:
    """Say in a line what a learner is, and what it trained on."""
    model = next(own for label, own in models.items() if learner in (label, model_of(label)))
    if control := model["identity"].get("control"):
        return CONTROLS.get(control, "A control of its task.")
    if "architecture" not in model:
        kind = "Answers from" if "answers" in model["identity"] else "The learner"
        return f"{kind} {model.get('source', 'in memory')}."
    parts = whole_distribution(model.get("training", {}))
    names = (
        p["task"]["name"] if "task" in p else _TRAINING.get(p["name"]) or p["name"] for p in parts
    )
    kind = _ARCHITECTURES.get(model["architecture"], f"The architecture {model['architecture']}")
    return f"{kind}. Its training data: {', '.join(dict.fromkeys(names)) or 'unknown'}."


def commands_behind(results: Sequence[Result]) -> list[Sequence[str]]:
    """Give each command once, with those that read other folders last."""
    commands = dict.fromkeys(tuple(map(str, result.run.get("command", ()))) for result in results)
    return sorted(filter(None, commands), key=lambda command: command[0] == "mlc-report")


# A line for each built-in probe, change and control, and an example from the episodes.

_PROBES = {
    "swap_span": "An operator swaps two runs of words",
    "swap_token": "An operator swaps two single words",
    "repeat_span": "An operator doubles a run of words",
    "sandwich_span": "An operator puts its left argument on both sides of its right one",
    "swap_span_nested": "The swap of two runs, inside another rule",
    "identity": "An operator changes nothing",
    "keep_left": "An operator drops its right argument",
    "keep_right": "An operator drops its left argument",
    "prefix_repeat": "An operator stands before its argument",
    "postfix_swap": "An operator stands after both its arguments",
    "rotate_three": "An operator has three arguments",
    "append_colour": "An operator adds a colour of its own",
    "two_words": "An operator is two words, one before each argument",
    "reverse_four": "An operator has four arguments",
    "synonyms": "Two words have one colour",
    "prim_w2": "A word means two colours, and is shown only alone",
    "prim_w3": "A word means three colours, and is shown only alone",
    "holdout_prim_w1": "A word of one colour is asked alone, and never shown so",
    "holdout_prim_w2": "A word of two colours is asked alone, and never shown so",
    "holdout_prim_w3": "A word of three colours is asked alone, and never shown so",
}
_CHANGES = {
    "original": "The episodes before any change",
    "rename": "Words and colours get each other's names: dax → RED may become lug → BLUE",
    "reorder": "The support is shuffled: its last pair may come first",
    "substitute": "Two primitives change places in the query: dax fep becomes lug fep",
    "localism": "The parts of the query are asked alone: dax fep and lug, for dax fep kiki lug",
    "synonym": "The query uses a new word for a primitive: tufa fep, if tufa and dax are both RED",
    "remove": "The support loses a pair that the query does not need: 14 become 13",
    "resample": "The support is drawn anew: 14 other pairs of the same grammar",
}
CONTROLS = {
    "ideal": "The best that the support allows. For the colours, the likeliest answer over the "
    "grammars of training that fit it: shown dax → RED and dax fep → RED RED, it takes fep "
    "to double.",
    "ideal_open": "The likeliest answer over the grammars that fit the support. It expects just "
    "the odd rules that the built-in probes have, such as a dropped argument. So it shows that a "
    "probe can be solved by a learner that expects such rules, and not that any learner should. "
    "Its search has a budget, so now and then it gives up on a determined query.",
    "induced": "A grammar that is induced from the training pairs, or from the support. Where it "
    "is right, the test can be passed from those pairs alone.",
    "word_by_word": "A shortcut that translates each word alone: dax lug gives RED BLUE, and no "
    "operator ever swaps them.",
    "nearest": "A shortcut that copies the output of the most similar support input: for lug fep, "
    "that of dax fep.",
}


def describe(chapter: Chapter, condition: str) -> list[str]:
    section = chapter.section
    if section.kind is Kind.CHANGES:
        return [_CHANGES[condition]] if condition in _CHANGES else []
    is_built_in = (
        section.kind is Kind.PROBES and not section.task and is_standard(chapter, condition)
    )
    lines = [_PROBES[condition]] if is_built_in and condition in _PROBES else []
    lines += section.run["settings"][condition].get("planting", {}).get("entries", ())
    episode = chapter.answers.episodes[condition][0]
    query = min(episode.queries, key=lambda query: len(query.input))
    words, answer = (shorten(" ".join(side), 60, placeholder=" …") for side in query)
    rules = map(str, episode.grammar.rules if episode.grammar else ())
    used = "; ".join(rule for rule in rules if {*rule.split()} & {*query.input})
    lines = [*lines, f"as in {words} → {answer}"]
    return [*lines, f"where {used.replace('->', '→')}"] if used else lines
