"""The episodes of each training step, as a function of the seed and the step alone."""

from dataclasses import replace
from random import Random

from mlc_lab.base.randomness import stream
from mlc_lab.data.datasets_grammar import Parameters
from mlc_lab.data.episodes import Episode
from mlc_lab.data.pairs import PairDrawer, Wanted
from mlc_lab.grammar.examples import Example
from mlc_lab.grammar.grammars import Interpreter, NoParseError, TooLongError
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.curriculum import Stage
from mlc_lab.training.drills import drill
from mlc_lab.training.targets import target_under

_BATCHES_SORTED_TOGETHER = 16
_TRIES_FOR_A_DRILL = 10


class EpisodeStream:
    def __init__(self, corpus: Corpus, config: TrainConfig, condition: str, seed: int) -> None:
        self._corpus, self._config, self._condition, self._seed = corpus, config, condition, seed
        self.steps_per_pool = _BATCHES_SORTED_TOGETHER if config.sort_by_length else 1
        # The latest of each, since steps are asked for in order.
        self._pools: dict[int, list[list[Episode]]] = {}
        self._orders: dict[int, list[int]] = {}

    def batch(self, step: int) -> list[Episode]:
        pool, index = divmod(step, self.steps_per_pool)
        if pool not in self._pools:
            self._pools = {pool: self._pool(pool)}
        return self._pools[pool][index]

    def _pool(self, number: int) -> list[list[Episode]]:
        batches, size = self.steps_per_pool, self._config.batch_size
        first = number * batches * size
        grown = self._config.curriculum_episodes
        longest = max(self._corpus.longest_input, self._corpus.longest_output)
        stage = Stage(min(1, first / grown) if grown else 1, longest)
        episodes = [self._episode(first + i, stage) for i in range(batches * size)]
        if self._config.sort_by_length:
            episodes.sort(key=lambda e: sum(len(i) + len(o) for i, o in e.support + e.queries))
        order = stream(self._seed, "pool", number).sample(range(batches), batches)
        return [episodes[i * size : (i + 1) * size] for i in order]

    def _episode(self, position: int, stage: Stage) -> Episode:
        rng = stream(self._seed, "episode", position)
        is_drill = rng.random() < self._config.drill_share_at(position)
        episode = (is_drill and self._drill(rng)) or self._cut(self._stored(position), stage, rng)
        if self._config.rename:
            words, colours = (
                dict(zip(tokens, rng.sample(tokens, len(tokens)), strict=True))
                for tokens in (self._corpus.vocabulary.words, self._corpus.vocabulary.colours)
            )
            episode = episode.rename(words, colours)
        queries = self._queries(episode, stage, rng)
        # The order matters: it decides which query a shared support sees.
        return replace(episode, queries=tuple(rng.sample(queries, len(queries))))

    def _drill(self, rng: Random) -> Episode | None:
        # From episodes picked apart from the others, which so keep the dataset's mix of rules.
        for _ in range(_TRIES_FOR_A_DRILL):
            episode = self._read(rng.randrange(len(self._corpus.episodes)))
            if not self._is_plain_sample(episode):
                continue
            if found := drill(episode, self._corpus.longest_output, rng):
                return found
        return None

    def _read(self, index: int) -> Episode:
        return self._corpus.vocabulary.respell(self._corpus.episodes[index], "the network")

    def _stored(self, position: int) -> Episode:
        count = len(self._corpus.episodes)
        lap, index = divmod(position, count)
        if lap not in self._orders:
            self._orders = {lap: stream(self._seed, "lap", lap).sample(range(count), count)}
        return self._read(self._orders[lap][index])

    def _cut(self, episode: Episode, stage: Stage, rng: Random) -> Episode:
        nsupport, nquery = stage.size(len(episode.support)), stage.size(len(episode.queries))
        if self._config.recut and self._is_plain_sample(episode):
            pairs = stage.pick(episode.support + episode.queries, nsupport + nquery, rng)
            support, queries = pairs[:nsupport], pairs[nsupport:]
        else:
            support = stage.pick(episode.support, nsupport, rng)
            queries = stage.pick(episode.queries, nquery, rng)
        queries += self._extra_queries(episode, stage, rng)
        return replace(episode, support=tuple(support), queries=tuple(queries), tags=())

    def _queries(self, episode: Episode, stage: Stage, rng: Random) -> list[Example]:
        if self._condition == "retrieve":
            return list(episode.support)
        colours = self._corpus.vocabulary.colours
        queries = [
            Example(query.input, target_under(self._condition, query, episode, colours, rng))
            for query in episode.queries
        ]
        if self._config.support_as_queries:
            return [*queries, *episode.support]
        return queries + stage.repeats(episode.support, rng)

    def _extra_queries(self, episode: Episode, stage: Stage, rng: Random) -> list[Example]:
        count = self._config.extra_queries
        if not count or stage.progress < 1 or not self._is_plain_sample(episode):
            return []
        assert episode.grammar is not None
        limits = Parameters(
            maxlen_input=self._corpus.longest_input,
            maxlen_output=self._corpus.longest_output,
        )
        used = episode.support + episode.queries
        return PairDrawer(rng, episode.grammar).take(Wanted(limits), count, used)

    def _is_plain_sample(self, episode: Episode) -> bool:
        """Whether any pair of its grammar would do as well as those that it has.

        Not so for a designed episode, or for people's answers, which repeat or stray.
        """
        grammar, vocabulary = episode.grammar, self._corpus.vocabulary
        pairs = episode.support + episode.queries
        if grammar is None or episode.designed or len(set(pairs)) < len(pairs):
            return False
        words, colours = set(vocabulary.words), set(vocabulary.colours)
        if not all(words >= {*r.words} and colours >= {*r.colours} for r in grammar.rules):
            return False
        interpreter = Interpreter(grammar)
        try:
            return all(interpreter.interpret(pair.input) == pair.output for pair in pairs)
        except (NoParseError, TooLongError):
            return False
