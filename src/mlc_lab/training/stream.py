"""The episodes of each training step: the ordinary stream, and the look-ups that may come first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from statistics import fmean

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Episode, Example, Vocabulary
from mlc_lab.core.task import Longest, Source
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.people import target_under
from mlc_lab.tasks.colours.practice import ALL_LEVELS, LOOKUP_LEVELS, drill, level_episode
from mlc_lab.tasks.colours.sampler import PairDrawer, Wanted
from mlc_lab.tasks.datasets import is_benchmark
from mlc_lab.training.config import SUPERVISED, TrainConfig
from mlc_lab.training.corpus import Corpus
from mlc_lab.training.plan import Plan

# Growing episodes from three short pairs to their full size.

_FIRST_SIZE = 3
_FIRST_REPEATS = 4


@dataclass(frozen=True, slots=True)
class Stage:
    """A point in the curriculum, from 0 at its start to 1 at its end.

    >>> [Stage(progress, longest=8).size(14) for progress in (0, 0.5, 1)]
    [3, 8, 14]
    """

    progress: float
    longest: int
    """The most tokens on either side of a pair in the data."""

    def size(self, full: int) -> int:
        return min(full, round(_FIRST_SIZE + (full - _FIRST_SIZE) * self.progress))

    def pick(self, pairs: Sequence[Example], count: int, rng: Random) -> list[Example]:
        """Pick pairs at random that are short enough for this stage, or else the shortest."""
        limit = self.size(self.longest)
        shuffled = rng.sample(pairs, len(pairs))
        shuffled.sort(key=lambda pair: max(limit, len(pair.input), len(pair.output)))
        return rng.sample(shuffled[:count], count)

    def repeats(self, support: Sequence[Example], rng: Random) -> list[Example]:
        """Pick support pairs to ask as queries, since looking up is the first thing to learn."""
        return rng.sample(support, round(min(len(support), _FIRST_REPEATS) * (1 - self.progress)))


FULL_SIZE = Stage(progress=1, longest=MAX_OUTPUT_TOKENS)


# The stream

_BATCHES_SORTED_TOGETHER = 16
_TRIES_FOR_A_DRILL = 10


class EpisodeStream:
    """The batch of each step. With several processes, each draws and sorts its own share."""

    def __init__(
        self,
        corpus: Corpus,
        config: TrainConfig,
        condition: str,
        seed: int,
        *,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self._corpus, self._config, self._condition, self._seed = corpus, config, condition, seed
        self.first_step = 0
        """The step that its episodes start at. Look-ups may come before."""
        self.places = range(rank, config.batch_size, processes)
        self.steps_per_pool = _BATCHES_SORTED_TOGETHER if config.sort_by_length else 1
        # Only the latest pool is kept, since steps are asked for in order.
        self._pools: dict[int, list[list[Episode]]] = {}

    def batch(self, step: int) -> list[Episode]:
        pool, index = divmod(step - self.first_step, self.steps_per_pool)
        if pool not in self._pools:
            self._pools = {pool: self._pool(pool)}
        return self._pools[pool][index]

    def _pool(self, number: int) -> list[list[Episode]]:
        batches, size = self.steps_per_pool, self._config.batch_size
        first = number * batches * size
        grown = self._config.curriculum_episodes
        progress = min(1, first / grown) if grown else 1
        episodes = [
            self._episode(first + batch * size + place, progress)
            for batch in range(batches)
            for place in self.places
        ]
        if self._config.sort_by_length:
            episodes.sort(key=lambda e: sum(len(i) + len(o) for i, o in e.support + e.queries))
        order = stream(self._seed, "pool", number).sample(range(batches), batches)
        share = len(self.places)
        return [episodes[i * share : (i + 1) * share] for i in order]

    def _episode(self, position: int, progress: float) -> Episode:
        rng = stream(self._seed, "episode", position)
        source = self._corpus.mixture.part_at(self._seed, position).source
        stage = Stage(progress, max(source.longest)) if source.longest else FULL_SIZE
        is_drill = rng.random() < self._config.drill_share_at(self._in_whole_run(position))
        if not (episode := self._drill(source, position, rng) if is_drill else None):
            episode = self._respelt(source.at(self._seed, position))
            # A smaller support might lack the pairs that make a designed episode's queries fair.
            stage = FULL_SIZE if episode.designed else stage
            episode = self._cut(episode, stage, source.longest, rng)
            share = self._config.small_support_share
            if share and not episode.designed and rng.random() < share:
                # Under `retrieve` the support pairs are the only queries, so one must stay.
                size = max(rng.randint(0, len(episode.support)), int(self._condition == "retrieve"))
                episode = replace(episode, support=episode.support[:size])
        if self._config.rename and not self._corpus.has_fixed_names:
            episode = episode.rename(*self._corpus.vocabulary.permutation(rng))
        queries = self._queries(episode, stage, rng)
        # The order matters: it decides which query a shared support sees.
        return replace(episode, queries=tuple(rng.sample(queries, len(queries))))

    def _in_whole_run(self, position: int) -> int:
        """Stretch a position after the look-ups over the whole run, so that drills end in time."""
        total = self._config.total_steps
        return position * total // (total - self.first_step)

    def _drill(self, source: Source, position: int, rng: Random) -> Episode | None:
        # No drill takes a designed episode's place, so those keep their share of a mixture.
        if not source.longest or (source.has_designed and source.at(self._seed, position).designed):
            return None
        # Drills are made from separate draws, so the other episodes keep the data's mix of rules.
        for _ in range(_TRIES_FOR_A_DRILL):
            episode = self._respelt(source.anywhere(rng))
            if not self._is_plain_sample(episode):
                continue
            if found := drill(episode, source.longest.output, rng, unary=self._config.drill_unary):
                return found
        return None

    def _respelt(self, episode: Episode) -> Episode:
        return self._corpus.vocabulary.respell(episode, "the network")

    def _cut(self, episode: Episode, stage: Stage, longest: Longest | None, rng: Random) -> Episode:
        config = self._config
        nsupport, nquery = stage.size(len(episode.support)), stage.size(len(episode.queries))
        wants_more = bool(config.extra_queries) and stage.progress >= 1
        is_plain = (config.recut or wants_more) and self._is_plain_sample(episode)
        if config.recut and is_plain:
            pairs = stage.pick(episode.support + episode.queries, nsupport + nquery, rng)
            support, queries = pairs[:nsupport], pairs[nsupport:]
        else:
            support = stage.pick(episode.support, nsupport, rng)
            queries = stage.pick(episode.queries, nquery, rng)
        if wants_more and is_plain and longest and episode.grammar:
            wanted = Wanted(Parameters(maxlen_input=longest.input, maxlen_output=longest.output))
            used = episode.support + episode.queries
            queries += PairDrawer(rng, episode.grammar).take(wanted, config.extra_queries, used)
        return replace(episode, support=tuple(support), queries=tuple(queries), tags=())

    def _queries(self, episode: Episode, stage: Stage, rng: Random) -> list[Example]:
        if self._condition == "retrieve":
            return list(episode.support)
        # Only people's own answers come here without a grammar, and they have their biases.
        is_peoples = self._condition == "algebraic+biases" and not episode.grammar
        condition = "algebraic" if is_peoples else self._condition
        colours = self._corpus.vocabulary.colours
        queries = [
            Example(query.input, target_under(condition, query, episode, colours, rng))
            for query in episode.queries
        ]
        if self._config.support_as_queries:
            return [*queries, *episode.support]
        return queries + stage.repeats(episode.support, rng)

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
        return grammar.gives(pairs)


# The first stage of training from random weights: tiny episodes, climbed by mastery.
#
# On whole episodes a plain network stays near 8%, as nothing there pays until it can find a word's
# colour in the support. Tiny episodes teach that.

_STEPS_PER_CHECK = 25
_MASTERED_BELOW = 0.08
_MOST_OF_A_RUN = 0.5
# Whole episodes teach rules too, though slowly. They never teach the look-ups.
_MOST_STEPS_ON_RULES = 1200
_SHARE_OF_REVIEW = 1 / 6
# At 0.002 the Transformer can stay for good on the second level.
_HIGHEST_RATE = 0.0005

_log = logging.getLogger(__name__)


def starts_with_lookups(plan: Plan, corpus: Corpus, is_planted: bool) -> bool:
    train, kind = plan.train, plan.architecture
    if train.lookups is not None:
        if train.lookups and (kind.defines("losses") or train.objective_name != SUPERVISED):
            raise UserError(
                "Look-ups judge mastery by the next-token loss, which this run does not minimise. "
                'Drop "lookups" from the training config.'
            )
        return train.lookups
    is_from_nothing = not (is_planted or plan.parent or kind.has_lookup_built_in)
    has_usual_loss = train.objective_name == SUPERVISED and not kind.defines("losses")
    # In other data a word's output may not stand in the support, or words may not concatenate.
    is_of_grammars = (
        not (plan.corpus or corpus.has_fixed_names or plan.dataset.condition == "retrieve")
        and plan.model.additional_context
        and all(episode.grammar for episode in corpus.held_out)
    )
    return is_from_nothing and has_usual_loss and is_of_grammars and train.curriculum_episodes > 0


def levels_of(plan: Plan) -> int:
    if not plan.train.rule_levels:
        return LOOKUP_LEVELS
    mixture = plan.dataset.mixture
    has_the_benchmarks_rules = (
        is_benchmark(Path(plan.dataset.data_dir), "train")
        if mixture is None
        else any(isinstance(item, dict) and item.get("default") for item in mixture)
    )
    if plan.corpus or not plan.family.benchmark or not has_the_benchmarks_rules:
        raise UserError(
            "rule_levels teach the benchmark's shapes of rule, which these data may hold back. "
            'Set "rule_levels": false in the training config.'
        )
    return ALL_LEVELS


@dataclass
class Lookups:
    """How far a run has climbed. The default is a run without look-ups."""

    last_step: int = 0
    """The number of steps that they took, or until then the most that they may take."""
    level: int = 0
    losses: list[float] = field(default_factory=list)
    """The losses since the last check of mastery."""

    levels: int = LOOKUP_LEVELS
    level_began: int = 0

    @staticmethod
    def within(total_steps: int, levels: int = LOOKUP_LEVELS) -> "Lookups":
        return Lookups(int(_MOST_OF_A_RUN * total_steps), levels=levels)

    @property
    def has_reached_rules(self) -> bool:
        return self.level >= LOOKUP_LEVELS and self.levels > LOOKUP_LEVELS

    def batch(self, step: int, places: range, vocabulary: Vocabulary, seed: int) -> list[Episode]:
        def draw(rng: Random) -> Episode:
            is_review = self.has_reached_rules and rng.random() < _SHARE_OF_REVIEW
            level = rng.randrange(LOOKUP_LEVELS - 1, self.level) if is_review else self.level
            return level_episode(level, vocabulary, rng)

        return [draw(stream(seed, "lookup", step, place)) for place in places]

    def rate_factor(self, train: TrainConfig, step: int) -> float:
        """Give the recipe's rate factor, capped during the look-ups and warming up after them."""
        if not self.last_step:
            return train.rate_factor(step)
        rate = train.muon_learning_rate if train.optimizer == "muon" else train.learning_rate
        since = max(0, step + 1 - self.last_step) * train.batch_size / max(1, train.warmup_episodes)
        return train.rate_factor(step) * min(1, _HIGHEST_RATE / rate + since)

    def take(self, loss: float, steps_done: int) -> None:
        """Take a step's loss. Mastery is checked at fixed steps, so a stop changes nothing."""
        self.losses.append(loss)
        if steps_done % _STEPS_PER_CHECK == 0:
            is_learnt = fmean(self.losses) < _MASTERED_BELOW
            is_overdue = steps_done - self.level_began >= _MOST_STEPS_ON_RULES
            if is_learnt or (is_overdue and self.has_reached_rules):
                self.level, self.level_began = self.level + 1, steps_done
                _log.info(
                    "Step %d: look-up level %d of %d is %s.",
                    steps_done,
                    self.level,
                    self.levels,
                    "learnt" if is_learnt else "given up",
                )
            self.losses = []
        if self.level == self.levels:
            self.last_step = steps_done
        elif steps_done == self.last_step:
            _log.warning(
                "After half of the run, the network is still on level %d of the %d of look-ups, "
                "and goes on to whole episodes. If it learns little there, train it for longer.",
                self.level + 1,
                self.levels,
            )
