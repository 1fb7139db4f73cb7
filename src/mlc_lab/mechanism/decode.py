"""What a linear classifier can read from the states. This shows correlation, and no cause."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mlc_lab.base.randomness import stream
from mlc_lab.mechanism.findings import CHOOSING, TRAINED, UNTRAINED, EpisodeSums, Tables, half_of
from mlc_lab.mechanism.passes import ANSWER, INPUT, QUERY, Subject, Token, sites_of
from mlc_lab.models.architecture import Architecture

SHUFFLED, COMMONEST = "shuffled labels", "commonest label"
# Fixed, so that nothing is tuned. A few dozen grammars meet a hundred dimensions, so it is strong.
_INVERSE_PENALTY = 0.1
# Looser, or in float32, a fit would stop short of its optimum at a place that rounding decides.
_TOLERANCE = 1e-6


def _role(token: Token) -> object:
    return len(token.path[-1].rule.variables)


def _colour(token: Token) -> object:
    rule = token.path[-1].rule
    return rule.template if rule.is_primitive else None


def _rule(token: Token) -> object:
    rule = token.path[-1].rule
    slots = (slot if isinstance(slot, int) else "colour" for slot in rule.slots)
    return tuple(slots) if rule.is_operator else None


def _first_argument(token: Token) -> object:
    rule = token.path[-1].rule
    arguments = (slot for slot in rule.slots if isinstance(slot, int))
    return next(arguments, None) if len(rule.variables) > 1 else None


def _depth(token: Token) -> object:
    return len(token.operators_above)


def _source(token: Token) -> object:
    node = token.path[-1]
    return None if node.children else node.input_span[0]


def _argument_of(token: Token) -> object:
    """Give the rule above the token's own, and which of its arguments that is."""
    *_, parent, node = (None, *token.path)
    return (str(parent.rule), parent.children.index(node)) if parent else "root"


# For each question: the tokens that it is asked at, and their label, or None to pass one over.
QUESTIONS: dict[str, tuple[str, Callable[[Token], object]]] = {
    "role of a query word": (QUERY, _role),
    "colour of a query word": (QUERY, _colour),
    "colour of a support word": (INPUT, _colour),
    "rule of a query word": (QUERY, _rule),
    "rule of a support word": (INPUT, _rule),
    "argument order of a query word": (QUERY, _first_argument),
    "depth of a query word": (QUERY, _depth),
    "source of the next colour": (ANSWER, _source),
}
# Of any other tree than a grammar's. A word alone tells none of these.
QUESTIONS_OF_TREES: dict[str, tuple[str, Callable[[Token], object]]] = {
    "role of a query word": (QUERY, _argument_of),
    "depth of a query word": (QUERY, _depth),
    "role of the next token": (ANSWER, _argument_of),
    "depth of the next token": (ANSWER, _depth),
    "source of the next token": (ANSWER, _source),
}


class Samples(NamedTuple):
    states: NDArray[np.float32]
    labels: NDArray[np.str_]
    episodes: NDArray[np.int64]

    def where(self, chosen: NDArray[np.bool_]) -> "Samples":
        return Samples(self.states[chosen], self.labels[chosen], self.episodes[chosen])

    def halves(self) -> tuple["Samples", "Samples"]:
        is_choosing = np.array([half_of(index) == CHOOSING for index in self.episodes.tolist()])
        return self.where(is_choosing), self.where(~is_choosing)

    def tally(self, guesses: NDArray[np.str_] | str) -> EpisodeSums:
        tally = EpisodeSums()
        for episode, is_right in zip(self.episodes, self.labels == guesses, strict=True):
            tally.add(int(episode), float(is_right))
        return tally


def decode(subject: Subject) -> Tables:
    tables = Tables()
    trained, untrained = (_collect(subject, net) for net in (subject.network, subject.untrained))
    for question in trained:
        if trained[question] and _can_be_learnt(next(iter(trained[question].values()))):
            _ask(tables, question, trained[question], untrained[question], subject.seed)
    return tables


def _ask(
    tables: Tables,
    question: str,
    trained: dict[str, Samples],
    untrained: dict[str, Samples],
    seed: int,
) -> None:
    tallies: dict[str, dict[str, EpisodeSums]] = {TRAINED: {}, UNTRAINED: {}, SHUFFLED: {}}
    for site, samples in trained.items():
        fitting, testing = samples.halves()
        labels = fitting.labels.tolist()
        stream(seed, "decode", question).shuffle(labels)
        tallies[TRAINED][site] = _fit_and_test(fitting, testing)
        tallies[UNTRAINED][site] = _fit_and_test(*untrained[site].halves())
        tallies[SHUFFLED][site] = _fit_and_test(fitting._replace(labels=np.array(labels)), testing)
    for series, by_site in tallies.items():
        for site, tally in by_site.items():
            tables.estimate(question, series, tally, (site, ""))
    best = _best_site(trained)
    fitting, testing = trained[best].halves()
    commonest = testing.tally(_commonest(fitting))
    tables.estimate(question, COMMONEST, commonest)
    controls = {SHUFFLED: tallies[SHUFFLED][best], COMMONEST: commonest}
    tables.finding(
        question, best, tallies[TRAINED][best], controls, tallies[UNTRAINED][_best_site(untrained)]
    )


def _collect(subject: Subject, network: Architecture) -> dict[str, dict[str, Samples]]:
    """Gather the states that have a label, by question and site."""
    sites = sites_of(network, "states", subject.cases)
    questions = QUESTIONS_OF_TREES if subject.cases[0].family.record else QUESTIONS
    found = {question: defaultdict[str, list[Samples]](list) for question in questions}
    for batch in subject.batches(network, subject.cases):
        activations, _ = batch.read(sites)
        for site, states in activations.items():
            rows = batch.tokens(sites[site].layout)
            for question, (part, label_of) in questions.items():
                labelled = [
                    (row, column, str(label), case.episode_index)
                    for row, case in enumerate(batch.cases)
                    # Every query of an episode brings the same support.
                    if part != INPUT or case.query_index == 0
                    for column, token in enumerate(rows[row])
                    if token.part == part and token.path and (label := label_of(token)) is not None
                ]
                if labelled:
                    row_of, column_of, labels, episodes = map(list, zip(*labelled, strict=True))
                    own = states[row_of, column_of].float().cpu().numpy()
                    found[question][site].append(Samples(own, np.array(labels), np.array(episodes)))
    return {
        question: {
            site: Samples(*map(np.concatenate, zip(*by_site.pop(site), strict=True)))
            for site in sites
            if site in by_site
        }
        for question, by_site in found.items()
    }


def _can_be_learnt(samples: Samples) -> bool:
    fitting, testing = samples.halves()
    return (
        len(set(fitting.labels)) > 1 and len(set(fitting.episodes)) > 1 and testing.labels.size > 0
    )


def _best_site(by_site: dict[str, Samples]) -> str:
    """Judged within the choosing half, whose episodes alternate between fitting and testing."""

    def accuracy(site: str) -> float:
        samples, _ = by_site[site].halves()
        is_fitting = np.isin(samples.episodes, np.unique(samples.episodes)[::2])
        return _fit_and_test(samples.where(is_fitting), samples.where(~is_fitting)).mean

    return max(by_site, key=accuracy)


def _commonest(samples: Samples) -> str:
    return str(Counter(samples.labels.tolist()).most_common(1)[0][0])


def _fit_and_test(fitting: Samples, testing: Samples) -> EpisodeSums:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if len(set(fitting.labels)) == 1:
        return testing.tally(_commonest(fitting))
    regression = LogisticRegression(C=_INVERSE_PENALTY, tol=_TOLERANCE, max_iter=5000)
    classifier = make_pipeline(StandardScaler(), regression)
    # Each step passes between NumPy's and SciPy's threads, which would spin against each other.
    with threadpool_limits(1, "blas"), warnings.catch_warnings():
        # With few episodes most rules occur once, which scikit-learn takes for a regression.
        warnings.filterwarnings("ignore", "The number of unique classes")
        classifier.fit(fitting.states.astype(np.float64), fitting.labels)
    return testing.tally(classifier.predict(testing.states))
