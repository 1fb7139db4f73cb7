"""How large an episode and an experiment may be. docs/reference/limits.md has every limit."""

from collections.abc import Sequence

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode

MAX_SUPPORT_PAIRS = 10_000
MAX_QUERIES = 100_000
MAX_RULES = 1000

MAX_SAMPLED_PAIRS = 1000
"""In a support, and among the queries."""
MAX_SAMPLED_RULES = 12
MAX_SAMPLED_SLOTS = 64
MAX_GENERATED_EPISODES = 999_999
"""File names have six digits, and their order is the episodes' order."""

# An experiment keeps its episodes and answers in memory.
MAX_EPISODES = 200_000
MAX_PAIRS = 5_000_000
MAX_TRAINING_BATCH = 10_000

# Attention takes time, and its masks memory, in the square of these.
MAX_SOURCE_TOKENS = 8192
MAX_INSPECTED_TOKENS = 2048


def check_episode(subject: str, support: int, queries: int, rules: int) -> None:
    for what, count, most in (
        ("support pairs", support, MAX_SUPPORT_PAIRS),
        ("queries", queries, MAX_QUERIES),
        ("rules", rules, MAX_RULES),
    ):
        if count > most:
            raise UserError(f"{subject} has {count:,} {what}, and the limit is {most:,}. Split it.")


def check_experiment(episodes: int, pairs: int) -> None:
    """The counts are over all its conditions."""
    for what, count, most in (("episodes", episodes, MAX_EPISODES), ("pairs", pairs, MAX_PAIRS)):
        if count > most:
            raise UserError(
                f"The experiment passes the limit of {most:,} {what}, over all its conditions. "
                "Lower --episodes, or run fewer conditions at a time."
            )


def in_memory(episodes: Sequence[Episode]) -> list[Episode]:
    """Reads a split for an experiment, and stops as soon as it proves too large."""
    read, pairs = [], 0
    for episode in episodes:
        pairs += len(episode.support) + len(episode.queries)
        check_experiment(len(episodes), pairs)
        read.append(episode)
    return read


def check_source(episode: Episode, reader: str, most: int = MAX_SOURCE_TOKENS) -> None:
    """A source is a query and the support, with two marks for each pair."""
    query = max((len(pair.input) for pair in episode.queries), default=0)
    tokens = query + sum(len(pair.input) + len(pair.output) + 2 for pair in episode.support)
    if tokens > most:
        raise UserError(
            f"{episode.where}: its support and a query come to {tokens:,} tokens, and the limit "
            f"for {reader} is {most:,}. Give it a smaller support."
        )


def check_count(name: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_EPISODES:
        raise UserError(f"{name} is {count!r}. Give a whole number from 1 to {MAX_EPISODES:,}.")
