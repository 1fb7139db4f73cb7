"""The control that shows whether the targets are right."""

from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.examples import Words
from mlc_lab.grammar.grammars import Grammar, NoParseError, TooLongError
from mlc_lab.learners.protocol import CAPPED, OK, Answer


class Oracle:
    """Interprets with the episode's own grammar. No `Learner` gets that, so this is none."""

    def answer_episode(self, episode: Episode, cap: int) -> list[Answer]:
        return [_interpret(episode.grammar, query.input, cap) for query in episode.queries]


def _interpret(grammar: Grammar | None, words: Words, cap: int) -> Answer:
    if grammar is None:
        return Answer((), "no_grammar")
    try:
        output = grammar.interpret(words)
    except NoParseError:
        return Answer((), "no_parse")
    except TooLongError:
        return Answer((), CAPPED)
    return Answer(output[:cap], CAPPED if len(output) > cap else OK)
