"""What the page says in words: of each learner, of each test, and of how it was made."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from textwrap import shorten

from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import Record
from mlc_lab.reporting.chapters import Chapter
from mlc_lab.reporting.profile import Profile, is_standard
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.mixtures import whole_distribution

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
        # The first ability is on items like training's.
        like_training, *abilities = (own.verdict for own in profile.standings[model])
        others = {*abilities, *profile.other_verdicts[model]}
        if like_training == "fails":
            answer = "Fails even on items like its training"
        elif "fails" in others:
            answer = (
                "Scores well, but fails other tests"
                if like_training == "holds"
                else "Fails some tests"
            )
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
