"""One pass of a network over some cases, with hooks that last no longer than the pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.episodes import Task
from mlc_lab.core.examples import Words
from mlc_lab.core.learner import OK, Answer
from mlc_lab.mechanism.tokens import Alignment, Case, Token
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.attention import HookPoint, additive_mask
from mlc_lab.models.contract import blaming
from mlc_lab.models.decoding import decode_batch, judge_steps
from mlc_lab.models.sites import SEGMENTS, Layout, Site

Edit: TypeAlias = Callable[[Tensor], Tensor | None]
"""Gets an activation with all its rows, and returns a replacement or None."""

_AXES = {
    "states": ("row", "token", "width"),
    "heads": ("row", "head", "token", "width"),
    "pattern": ("row", "head", "token", "seen"),
}
_MOST_TOKENS = 4096


def sites_of(network: Architecture, kind: str | None = None) -> dict[str, Site]:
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
    return {name: site for name, site in sites.items() if kind in (None, site.kind)}


class Outcome(NamedTuple):
    logits: Float[Tensor, "row step symbol"]
    steps_right: Bool[Tensor, "row step"]
    """Whether the likeliest symbol is the answer's next one. True past its end mark."""
    chance: list[float]
    """Of the whole answer."""
    decoded: Sequence[Answer] = ()
    """From a network with its own decoding, whose answer counts as certain."""

    @property
    def right(self) -> list[bool]:
        """Just where greedy decoding gives the answer: it leaves it at the first wrong step."""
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

    def read(self, names: Iterable[str]) -> tuple[dict[str, Tensor], Outcome]:
        found: dict[str, Tensor] = {}

        def keep(name: str, activation: Tensor) -> None:
            # A copy, in case the network goes on to change it in place.
            found[name] = activation.clone()

        outcome = self.run({name: partial(keep, name) for name in names})
        return found, outcome

    @torch.no_grad()
    def run(self, edits: Mapping[str, Edit] | None = None) -> Outcome:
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
        return Outcome(logits, steps_right, chosen.sum(1).exp().tolist(), decoded)

    def _as_logits(self, decoded: Sequence[Answer]) -> Float[Tensor, "row step symbol"]:
        """Only an answer that ended has the end mark."""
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
