"""Passes of a network with hooks on its activations, for the analyses and for a user."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.store import lineage
from mlc_lab.core.episodes import Episode, Example, Task, Words, shortest_first
from mlc_lab.core.learner import CAPPED, OK, Answer, NoAnswer
from mlc_lab.core.task import Condition
from mlc_lab.core.trees import Node
from mlc_lab.loading import load_specs
from mlc_lab.mechanism.findings import ALL, half_of
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.contract import blaming
from mlc_lab.models.decoding import NetworkLearner, decode_batch, judge_steps
from mlc_lab.models.layers import SEGMENTS, HookPoint, Layout, Site, additive_mask
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.plan import Plan

# What each position of an activation stands for: a token, and its node in the true parse.

QUERY, ANSWER, INPUT, OUTPUT, PAIR, MARK = "query", "answer", "input", "output", "pair", "mark"


class Token(NamedTuple):
    part: str
    """`query`, `answer`, a support pair's `input` or `output`, a whole `pair`, or a `mark`."""
    text: str = ""
    """At a step of the answer, the symbol that it reads."""
    position: int = 0
    """Within its part."""
    pair: int | None = None
    path: tuple[Node, ...] = ()
    """From the root of its example's parse down to `node`. Empty where there is none."""

    @property
    def node(self) -> Node | None:
        """The rule that takes this word, or that gives this colour, or this step's next one."""
        return self.path[-1] if self.path else None

    @property
    def operators_above(self) -> list[Node]:
        return [node for node in self.path[:-1] if getattr(node.rule, "is_operator", True)]


_Parsed: TypeAlias = tuple[list[Token], list[Token]]
"""The input and the output of an example."""


class Case(NamedTuple):
    """One query of one episode."""

    episode: Episode
    query_index: int
    episode_index: int = 0
    """Episodes that are one unit share it, and so lie in the same half."""
    family: Family = COLOURS
    """The task, which knows the query's parse."""

    @property
    def query(self) -> Example:
        return self.episode.queries[self.query_index]


def cases_of(episodes: Sequence[Episode], family: Family = COLOURS) -> list[Case]:
    """Episodes with the same support are one unit, or a classifier is tested on what it fitted."""
    units: dict[object, int] = {}
    keys = (
        frozenset(e.support) or n for e, n in zip(episodes, family.units(episodes), strict=True)
    )
    return [
        Case(episode, query_index, units.setdefault(key, len(units)), family)
        for key, episode in zip(keys, episodes, strict=True)
        for query_index in range(len(episode.queries))
    ]


class Alignment:
    """The tokens of one case, while the network reads `answer` as its own.

    >>> from mlc_lab import Grammar
    >>> grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 f u2 -> [u2] [u1]"])
    >>> case = Case(Episode((), (Example(("a", "f", "b"), ("B", "A")),), grammar), 0)
    >>> [(t.text, t.node and str(t.node.rule)) for t in Alignment(case, ("B", "A")).answer]
    [('SOS', 'b -> B'), ('B', 'a -> A'), ('A', None)]
    """

    def __init__(self, case: Case, answer: Words) -> None:
        self._case, self._answer = case, answer

    def tokens(self, layout: Layout) -> list[Token]:
        return [token for segment in layout for token in self._segment(segment)]

    @cached_property
    def query(self) -> list[Token]:
        words, _ = self._query
        return [token._replace(part=QUERY) for token in words]

    @cached_property
    def answer(self) -> list[Token]:
        target, answer = self._case.query.output, self._answer
        _, colours = self._query
        steps = []
        for step, text in enumerate(("SOS", *answer)):
            # Once an answer has gone wrong, the true parse says nothing about its next step.
            is_on_track = step < len(target) and answer[:step] == target[:step]
            steps.append(Token(ANSWER, text, step, None, colours[step].path if is_on_track else ()))
        return steps

    @cached_property
    def _query(self) -> _Parsed:
        case = self._case
        return _parsed(case.query, case.family.tree(case.episode, case.query))

    @property
    def _support(self) -> list[_Parsed]:
        return _parsed_support(replace(self._case.episode, queries=(), id="", tags=()))

    def _segment(self, name: str) -> Iterator[Token]:
        match name:
            case "query":
                yield from self.query
            case "answer":
                yield from self.answer
            case "mark":
                yield Token(MARK)
            case "pairs":
                for index, pair in enumerate(self._case.episode.support):
                    yield Token(PAIR, str(pair), 0, index)
            case "unmarked_support":
                for words, colours in self._support:
                    yield from (*words, *colours)
            case "support" | "sorted_support":
                pairs, parsed = self._case.episode.support, self._support
                for index in range(len(pairs)) if name == "support" else shortest_first(pairs):
                    words, colours = parsed[index]
                    yield from (*words, Token(MARK, "IO", 0, index))
                    yield from (*colours, Token(MARK, "SOS", 1, index))
                yield Token(MARK, "EOS")


# Every query of an episode brings the same support, to every network and analysis.
@lru_cache(maxsize=2**10)
def _parsed_support(episode: Episode) -> list[_Parsed]:
    return [_parsed(own, episode.parse_of(own), pair) for pair, own in enumerate(episode.support)]


def _parsed(example: Example, root: Node | None, pair: int | None = None) -> _Parsed:
    words: list[tuple[Node, ...]] = [()] * len(example.input)
    colours: list[tuple[Node, ...]] = [()] * len(example.output)
    paths = [*_paths((root,))] if root else []
    leaves = Counter(path[-1].input_span for path in paths if not path[-1].children)
    # Children come after their parent, which so keeps only the tokens of its own rule.
    for path in paths:
        node = path[-1]
        # A word that fills two arguments, as in `f ( a , a )`, has no one place in the tree.
        own = path if node.children or leaves[node.input_span] == 1 else ()
        for owners, spans in ((words, [node.input_span]), (colours, node.output_spans)):
            for start, end in spans:
                owners[start:end] = [own] * (end - start)
    return (
        [Token(INPUT, text, i, pair, words[i]) for i, text in enumerate(example.input)],
        [Token(OUTPUT, text, i, pair, colours[i]) for i, text in enumerate(example.output)],
    )


def _paths(path: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    yield path
    for child in path[-1].children:
        yield from _paths((*path, child))


# One pass of a network over some cases, with hooks that last no longer than the pass.

Edit: TypeAlias = Callable[[Tensor], Tensor | None]
"""Gets an activation with all its rows, and returns a replacement or None."""

_AXES = {
    "states": ("row", "token", "width"),
    "heads": ("row", "head", "token", "width"),
    "pattern": ("row", "head", "token", "seen"),
}
_MOST_TOKENS = 4096


def sites_of(
    network: Architecture, kind: str | None = None, cases: Sequence[Case] = ()
) -> dict[str, Site]:
    """Give the network's sites, without those of a memory of pairs if a case leaves it empty."""
    owner = f"{type(network).__name__}.sites"
    with blaming(owner):
        sites = dict(network.sites())
    for name, site in sites.items():
        if not isinstance(site, Site) or not isinstance(site.point, HookPoint):
            raise UserError(f"{owner} must give a Site with a HookPoint for {name!r}.")
        if site.kind not in _AXES:
            raise UserError(f"{owner}: {name!r} has no known kind. {suggest(site.kind, _AXES)}")
        if network.defines("decode") and "answer" in (*site.layout, *site.seen):
            raise UserError(
                f"{owner}: {name!r} lies along the answer, but a network with its own decoding is "
                "never given one to read. Leave it out."
            )
        for layout in (site.layout, site.seen) if site.kind == "pattern" else (site.layout,):
            if isinstance(layout, str) or not layout or not SEGMENTS.keys() >= set(layout):
                raise UserError(
                    f"{owner}: {name!r} has the layout {layout!r}. Give a tuple of these: "
                    f"{', '.join(SEGMENTS)}. A pattern needs one for `seen` too."
                )
    if not all(case.episode.support for case in cases):
        sites = {n: s for n, s in sites.items() if ("pairs",) not in ((*s.layout,), (*s.seen,))}
    return {name: site for name, site in sites.items() if kind in (None, site.kind)}


class PassResult(NamedTuple):
    logits: Float[Tensor, "row step symbol"]
    steps_right: Bool[Tensor, "row step"]
    """Whether the likeliest symbol is the answer's next one. True past its end mark."""
    chance: list[float]
    """Of the whole answer."""
    decoded: Sequence[Answer] = ()
    """From a network with its own decoding, whose answer counts as certain."""

    @property
    def right(self) -> list[bool]:
        """Tell for each row whether greedy decoding gives the answer, by taking no wrong step."""
        return self.steps_right.all(1).tolist()


class Batch:
    """Each case is a row. The decoder reads `answers`, which default to the targets."""

    def __init__(
        self,
        network: Architecture,
        cases: Sequence[Case],
        answers: Sequence[Words] | None = None,
        cap: int | None = None,
    ) -> None:
        self.network, self.cases, self.sites = network.as_inspected(), cases, sites_of(network)
        answers = answers or [case.query.output for case in cases]
        self.alignments = [Alignment(*pair) for pair in zip(cases, answers, strict=True)]
        tasks = [Task(case.episode.support, (case.query.input,)) for case in cases]
        inputs = (network.make_batch(tasks), *network.target.teacher_forcing(answers))
        self._batch, self._prefixes, self._following = to_device(inputs, network.device)
        self._cap = cap or max(map(len, answers)) + 1
        self._tokens: dict[Layout, list[list[Token]]] = {}
        self._unedited_encoding: Any = None

    def tokens(self, layout: Layout) -> list[list[Token]]:
        layout = tuple(layout)
        if layout not in self._tokens:
            self._tokens[layout] = [alignment.tokens(layout) for alignment in self.alignments]
        return self._tokens[layout]

    def read(self, names: Iterable[str]) -> tuple[dict[str, Tensor], PassResult]:
        found: dict[str, Tensor] = {}

        def keep(name: str, activation: Tensor) -> None:
            # A copy, in case the network goes on to change it in place.
            found[name] = activation.clone()

        outcome = self.run({name: partial(keep, name) for name in names})
        return found, outcome

    @torch.no_grad()
    def run(self, edits: Mapping[str, Edit] | None = None) -> PassResult:
        waiting = dict(edits or {})
        for name in waiting.keys() - self.sites.keys():
            raise UserError(f"There is no activation {name!r}. {suggest(name, self.sites)}")
        network, decoded = self.network, []
        if network.defines("decode"):
            with self._hooks(waiting, list(waiting)):
                decoded = decode_batch(network, self._batch, len(self.cases), self._cap)
            logits = self._as_logits(decoded)
        else:
            encoded = self._encode(waiting)
            with self._hooks(waiting, list(waiting)):
                logits = network.next_token_logits(encoded, self._prefixes)
        for name in waiting:
            how = "" if self.sites[name].call is None else " as often as its Site says"
            raise UserError(
                f"The network never passed {name!r} through its HookPoint{how}. Call it."
            )
        chosen, steps_right = judge_steps(logits, self._following, network.target.pad)
        return PassResult(logits, steps_right, chosen.sum(1).exp().tolist(), decoded)

    def _as_logits(self, decoded: Sequence[Answer]) -> Float[Tensor, "row step symbol"]:
        """Turn answers into certain logits. Only an answer that ended has the end mark."""
        target, steps = self.network.target, self._following.shape[1]
        rows = [[*target.ids(a.words), *[target.end] * (a.status == OK)] for a in decoded]
        symbols = torch.tensor([(row + [target.pad] * steps)[:steps] for row in rows])
        return additive_mask(symbols[..., None] == torch.arange(target.size)).to(
            self.network.device
        )

    def _encode(self, waiting: dict[str, Edit]) -> Any:
        """`encode` never sees the answer, so edits that need one can share its work."""
        if early := [name for name in waiting if "answer" not in self.sites[name].layout]:
            with self._hooks(waiting, early):
                return self.network.encode(self._batch)
        if self._unedited_encoding is None:
            self._unedited_encoding = self.network.encode(self._batch)
        return self._unedited_encoding

    @contextmanager
    def _hooks(self, waiting: dict[str, Edit], names: Sequence[str]) -> Iterator[None]:
        """Each edit leaves `waiting` as it is made."""
        calls = {name: count() for name in names}

        def hook(name: str, _point: object, _inputs: object, activation: Tensor) -> Tensor | None:
            if self.sites[name].call not in (None, next(calls[name])):
                return None
            if name not in waiting:
                raise UserError(
                    f"The network passed {name!r} through its HookPoint twice. Say which time its "
                    "Site stands for, as in Site(..., call=0)."
                )
            self._check_shape(name, activation)
            return waiting.pop(name)(activation)

        with ExitStack() as handles:
            for name in names:
                point = self.sites[name].point
                handles.enter_context(point.register_forward_hook(partial(hook, name)))
            yield

    def _check_shape(self, name: str, activation: Tensor) -> None:
        site = self.sites[name]
        axes, least = _AXES[site.kind], {"token": max(map(len, self.tokens(site.layout)))}
        if site.kind == "pattern":
            least["seen"] = max(map(len, self.tokens(site.seen)))
        shape = tuple(getattr(activation, "shape", ()))
        sizes = dict(zip(axes, shape, strict=False))
        is_right_kind = len(shape) == len(axes) and sizes["row"] == len(self.cases)
        if not is_right_kind or any(sizes[axis] < size for axis, size in least.items()):
            raise UserError(
                f"The activation {name!r} has the shape {shape}, but its Site promises "
                f"({', '.join(axes)}) with {len(self.cases)} rows and at least "
                f"{' by '.join(map(str, least.values()))} tokens. Mend its kind or its layout."
            )


def in_batches(cases: Sequence[Case], most_rows: int) -> Iterator[list[Case]]:
    """Cases of like length together, so that little is padding and memory stays bounded."""
    rows: list[Case] = []
    for case in sorted(cases, key=_token_count):
        if rows and (len(rows) == most_rows or (len(rows) + 1) * _token_count(case) > _MOST_TOKENS):
            yield rows
            rows = []
        rows.append(case)
    if rows:
        yield rows


def as_mask(chosen: Sequence[Sequence[bool]], width: int, device: torch.device) -> Tensor:
    """(row, token), and False at the padding."""
    rows = [[*row, *[False] * (width - len(row))] for row in chosen]
    return torch.tensor(rows, dtype=torch.bool, device=device)


def _token_count(case: Case) -> int:
    return sum(len(e.input) + len(e.output) + 2 for e in (case.query, *case.episode.support))


# What an analysis of activations is given.


@dataclass(frozen=True)
class Subject:
    network: Architecture
    untrained: Architecture
    cases: Sequence[Case]
    seed: int
    batch_size: int

    def half(self, half: str) -> list[Case]:
        return [case for case in self.cases if half in (ALL, half_of(case.episode_index))]

    def batches(self, network: Architecture, cases: Sequence[Case]) -> Iterator[Batch]:
        return (Batch(network, rows) for rows in in_batches(cases, self.batch_size))


# The network that a checkpoint started from, as a control for what training added.


def first_run(training: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record of the run that began with random weights, behind any `--init-from`."""
    return lineage(training)[-1]


def untrained_twin(network: Architecture, training: Mapping[str, Any], seed: int) -> Architecture:
    """Rebuild the network as its first run began it. `seed` serves where none is on record."""
    run = first_run(training)
    recipe = TrainConfig(
        plant_heads=bool(run.get("planted_heads")),
        carry_tokens=bool(run.get("train_config", {}).get("carry_tokens")),
    )
    kind = type(network)
    plan = Plan(kind.__name__, kind, network.config, recipe, DatasetConfig(), run.get("seed", seed))
    with torch.random.fork_rng(devices=[]):
        twin, _ = plan.initial_network(network.vocabulary)
    return twin.to(network.device).eval()


# Reading and replacing the activations of one query, from Python.


class Activation(NamedTuple):
    values: Tensor
    """Without padding: (token, width), (head, token, width), or a pattern's (head, token, seen)."""
    tokens: list[Token]
    seen: list[Token]


Replacement: TypeAlias = Callable[[Activation], Tensor]


class Inspector:
    """A network, with its activations by name. No hook outlasts a call."""

    def __init__(self, network: Architecture, training: Mapping[str, Any] | None = None) -> None:
        self.network, self._training = network.eval(), training or {}
        self.names = list(sites_of(network))
        if not self.names:
            raise UserError(f"{type(network).__name__} names no activations. Give it `sites`.")

    @classmethod
    def load(
        cls, model: str | Path, *, architecture: str | None = None, device: str = "auto"
    ) -> "Inspector":
        """`model` is an item of `--models`."""
        (spec,) = load_specs([str(model)], device=device, architecture=architecture)
        if not isinstance(spec.learner, NetworkLearner):
            raise UserError(f"{model} is no network, so it has no activations. Name a checkpoint.")
        return cls(spec.learner.network, spec.details["training"])

    def untrained(self) -> "Inspector":
        return Inspector(untrained_twin(self.network, self._training, seed=0), self._training)

    def read(
        self,
        episode: Episode,
        query: int = 0,
        names: Iterable[str] | None = None,
        *,
        answer: Words | None = None,
    ) -> dict[str, Activation]:
        """Read activations while the decoder reads `answer`, or else the query's target."""
        case = self._case(episode, query)
        for colour in set(answer or ()).difference(self.network.vocabulary.colours):
            raise UserError(f"The answer has the colour {colour!r}, which this network lacks.")
        batch = Batch(self.network, [case], None if answer is None else [tuple(answer)])
        names = [*sites_of(self.network, cases=[case])] if names is None else names
        found, _ = batch.read([names] if isinstance(names, str) else names)
        return {name: _aligned(batch, name, values) for name, values in found.items()}

    def answer(
        self, episode: Episode, query: int = 0, replace: Mapping[str, Replacement] | None = None
    ) -> Words | NoAnswer:
        """The greedy answer. Each replacement is called at every step, with the tokens so far."""
        case, target = self._case(episode, query), self.network.target
        answer: Words = ()
        cap = Condition("", "").cap_for([episode])
        for _ in range(cap + 1):
            batch = Batch(self.network, [case], [answer], cap)
            edits: dict[str, Edit] = {
                name: partial(_replaced, batch, name, change)
                for name, change in (replace or {}).items()
            }
            outcome = batch.run(edits)
            for own in outcome.decoded:
                return own.words if own.status == OK else NoAnswer(own.status)
            symbol = int(outcome.logits[0, len(answer)].argmax())
            if symbol >= target.start:
                return answer if symbol == target.end else NoAnswer("special_token")
            answer += (target.names[symbol],)
        return NoAnswer(CAPPED)

    def steps(self, episode: Episode, query: int = 0) -> str:
        """The steps behind the answer, from a network that can tell them."""
        case, network = self._case(episode, query), self.network
        if not network.defines("explain"):
            raise UserError(
                f"{type(network).__name__} takes no steps that it could show. "
                "Use a network such as recursive."
            )
        task = Task(case.episode.support, (case.query.input,))
        with torch.no_grad():
            (lines,) = network.explain(task, Condition("", "").cap_for([episode]))
        return lines

    def _case(self, episode: Episode, query: int) -> Case:
        if query not in range(len(episode.queries)):
            raise UserError(f"query is {query!r}. Give an index below {len(episode.queries)}.")
        spelt = NetworkLearner(self.network).respell(episode, "this network")
        spelt = self.network.vocabulary.respell(spelt, "this network", any_words=True)
        return Case(spelt, query, family=episode.drawn_by or COLOURS)


def _aligned(batch: Batch, name: str, rows: Tensor) -> Activation:
    """Pair an activation with its tokens. Its values are a view of `rows`."""
    site = batch.sites[name]
    (tokens,) = batch.tokens(site.layout)
    (seen,) = batch.tokens(site.seen if site.kind == "pattern" else ())
    return Activation(rows[0, ..., : len(tokens), : len(seen) or None], tokens, seen)


def _replaced(batch: Batch, name: str, change: Replacement, rows: Tensor) -> Tensor:
    rows = rows.clone()
    activation = _aligned(batch, name, rows)
    new: object = change(activation)
    if not isinstance(new, Tensor) or new.shape != activation.values.shape:
        found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise UserError(
            f"The replacement for {name!r} must return a tensor of the shape "
            f"{tuple(activation.values.shape)}, but returned {found}."
        )
    activation.values.copy_(new.clone())
    return rows
