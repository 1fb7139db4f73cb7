"""What is new in a test set, without training anything."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from pandas import DataFrame

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Example
from mlc_lab.core.trees import Node
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.reporting.plots import COLOURS, image_files
from mlc_lab.tasks.pairs.fixed_splits import OWN, FixedSplit, read_fixed_split, split_named
from mlc_lab.tasks.pairs.novelty import Novelty

# Keysers et al. (2020): what matters of a compound is whether training has it at all.
_ATOM_ALPHA, _COMPOUND_ALPHA = 0.5, 0.1
_COUNTS = ("leaked_items", "unseen_tokens")
_DIVERGENCES = ("atom_divergence", "compound_divergence")
_FIT = "grammar_accuracy"
_WHOLE_FORM = re.compile(r"\w[(\[{][^)\]}]*\w[(\[{]")
_log = logging.getLogger(__name__)


class Audit(NamedTuple):
    measures: DataFrame
    items: DataFrame
    """What is new in each test item."""
    compounds_are: str
    new_compounds: Counter[str]
    """The number of test items with each."""
    grammar: str = ""
    """The induced grammar as text, if one was induced."""


def audit_files(
    train: str | Path | None = None,
    test: str | Path | None = None,
    out_dir: str | Path | None = None,
    split_brackets: bool = False,
    task: str | Path | None = None,
    grammar: bool = False,
) -> Audit:
    if task and not (train or test):
        split = split_named(task)
    elif train and test and not task:
        split = read_fixed_split(OWN, Path(train).expanduser(), Path(test).expanduser())
    else:
        raise UserError("Give either --task, or both --train and --test.")
    given = [*split.lines]
    if split_brackets:
        split = split.converted(_split_at_brackets)
    found = audit_split(split, grammar)
    if out_dir is not None:
        folder = Path(out_dir).expanduser()
        if folder.is_file():
            raise UserError(f"{folder} is a file. Give --out-dir a folder.")
        files = {"audit.csv": as_csv(found.measures), "audit_items.csv": as_csv(found.items)}
        files |= image_files(_figure(found), "audit")
        if found.grammar or (folder / "grammar.txt").exists():  # It may be of another split.
            files["grammar.txt"] = found.grammar.encode() or b"This audit induced no grammar.\n"
        for path in given:
            if path.resolve() in {(folder / name).resolve() for name in files}:
                raise UserError(f"The audit would overwrite {path}. Choose another --out-dir.")
        atomic.write_together({folder / name: content for name, content in files.items()})
    return found


def audit_split(split: FixedSplit, grammar: bool = False) -> Audit:
    """Measure what is new in a split's test set.

    Logical forms have trees, and take long to induce, so they get a grammar only if asked.
    """
    train, test = Counter(split.train), Counter(item.pair for item in split.test)
    novelty = Novelty(split)
    compounds = {pair: [*_compounds(novelty, pair)] for pair in (*train, *test)}
    atoms, parts = (
        [_frequencies((of(pair), count) for pair, count in side.items()) for side in (train, test)]
        for of in (_atoms, compounds.__getitem__)
    )
    inputs = {pair.input for pair in train}
    longest_input, longest_output = (max(len(pair[side]) for pair in train) for side in (0, 1))
    deepest = max(novelty.depth(pair) or 0 for pair in train)
    new = {pair: sorted({c for c in compounds[pair] if c not in parts[0]}) for pair in test}
    items = DataFrame(
        {
            **{"input": " ".join(pair.input), "output": " ".join(pair.output), "case": case},
            "leaked": pair.input in inputs,
            "unseen_tokens": " ".join(sorted({a[1] for a in _atoms(pair) if a not in atoms[0]})),
            "longer_input": len(pair.input) > longest_input,
            "longer_output": len(pair.output) > longest_output,
            "deeper": None if (depth := novelty.depth(pair)) is None else depth > deepest,
            "new_compounds": " | ".join(new[pair]),
        }
        for pair, case in split.test
    ).astype({"deeper": "boolean"})
    values = {
        "leaked_items": items["leaked"].sum(),
        "unseen_tokens": len(atoms[1].keys() - atoms[0].keys()),
        "longer_inputs": items["longer_input"].mean(),
        "longer_outputs": items["longer_output"].mean(),
        "deeper": items["deeper"].fillna(False).mean() if novelty.source else None,
        "new_compounds": (items["new_compounds"] != "").mean(),
        "atom_divergence": divergence(atoms[0], atoms[1], _ATOM_ALPHA),
        "compound_divergence": divergence(parts[0], parts[1], _COMPOUND_ALPHA),
    }
    if grammar := grammar or split.language in ("scan", None):
        values[_FIT] = novelty.fit.accuracy
    if form := next(filter(_WHOLE_FORM.search, split.vocabulary.colours), None):
        _log.warning(
            "The output %.60s is one token of nested brackets, so the outputs' tokens and lengths "
            "are unknown. Give --split-brackets to split them at brackets and commas.",
            form,
        )
        values |= dict.fromkeys(("unseen_tokens", "longer_outputs", "atom_divergence"))
        items = items.assign(unseen_tokens=None, longer_output=None)
    measures = DataFrame({"measure": [*values], "value": [*values.values()]})
    return Audit(
        measures.astype({"value": float}).round(6),
        items,
        "subtrees of two levels" if novelty.source else "runs of two and three input tokens",
        Counter(compound for pair in test.elements() for compound in new[pair]),
        _with_its_fit(novelty) if grammar else "",
    )


def _with_its_fit(novelty: Novelty) -> str:
    verdict = "It fits." if novelty.grammar_fits else "It does not fit, and no tree of it is used."
    said = f"# This grammar answers {novelty.fit.accuracy:.1%} of held-out training pairs."
    return f"{said} {verdict}\n{novelty.fit.grammar.text()}"


def _split_at_brackets(pair: Example) -> Example:
    return pair._replace(
        output=tuple(re.findall(r"[][(){},]|[^][(){},\s]+", " ".join(pair.output)))
    )


def divergence(train: Counter[Any], test: Counter[Any], alpha: float) -> float | None:
    """Give 1 minus the Chernoff coefficient, or None if the test set has nothing to count.

    >>> divergence(Counter("aab"), Counter("aab"), 0.1), divergence(Counter("a"), Counter("b"), 0.1)
    (0.0, 1.0)
    """
    if not test:
        return None
    shared = sum(train[key] ** alpha * test[key] ** (1 - alpha) for key in test if key in train)
    scale = max(1, train.total()) ** alpha * test.total() ** (1 - alpha)
    return abs(round(float(1 - shared / scale), 12))


def _frequencies(counted: Iterable[tuple[Iterable[Any], int]]) -> Counter[Any]:
    found: Counter[Any] = Counter()
    for keys, count in counted:
        for key in keys:
            found[key] += count
    return found


def _atoms(pair: Example) -> list[tuple[int, str]]:
    """Give each token with its side, since one seen only as an input was never an answer."""
    return [(side, token) for side, tokens in enumerate(pair) for token in tokens]


def _compounds(novelty: Novelty, pair: Example) -> Iterator[str]:
    split = novelty.split
    if novelty.source:
        if tree := split.tree(pair) or novelty.tree(pair):
            yield from _subtrees(tree, split.language in ("scan", None))
        else:
            yield f"no tree for: {' '.join(pair.input)}"
        return
    for size in (2, 3):
        yield from (" ".join(pair.input[i : i + size]) for i in range(len(pair.input) - size + 1))


def _subtrees(tree: Node[str], is_parse: bool) -> Iterator[str]:
    """Write each node with its children, or in a dependency tree with each child and its role."""
    if is_parse:
        if tree.children:
            yield f"{tree.rule} ({', '.join(str(child.rule) for child in tree.children)})"
        below = tree.children
    else:
        links = [(role.rule, child) for role in tree.children for child in role.children]
        yield from (f"{tree.rule} ({role}: {child.rule})" for role, child in links)
        below = tree.children if tree.rule == "AND" else tuple(child for _, child in links)
    for child in below:
        yield from _subtrees(child, is_parse)


def _figure(found: Audit) -> Figure:
    items, values = found.items, found.measures.set_index("measure")["value"].dropna()
    shares = {
        "leaked input": items["leaked"].mean(),
        **(
            {"unseen token": (items["unseen_tokens"] != "").mean()}
            if "unseen_tokens" in values
            else {}
        ),
        **{
            str(name).replace("_", " "): v
            for name, v in values.drop([_FIT, *_COUNTS, *_DIVERGENCES], errors="ignore").items()
        },
    }
    divergences = {
        name.partition("_")[0] + "s": values[name] for name in _DIVERGENCES if name in values
    }
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, bars, form in ((left, shares, "{:.1%}"), (right, divergences, "{:.3f}")):
        axes.bar_label(
            axes.barh([*bars], [*bars.values()], 0.6, color=COLOURS[0]), fmt=form, padding=3
        )
        axes.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    left.xaxis.set_major_formatter(PercentFormatter(1))
    left.set_xlabel(f"Share of the {len(items):,} test items")
    right.set_xlabel("Divergence from training")
    figure.suptitle(f"What is new in the test set. Compounds are {found.compounds_are}.", size=10)
    return figure
