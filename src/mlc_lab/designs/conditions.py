"""A condition: one row of a result, whether validation, a probe or a sweep's cell."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets_grammar import Parameters
from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.examples import MAX_OUTPUT_TOKENS
from mlc_lab.grammar.rules import Rule

_CAP_MARGIN = 2


@dataclass(frozen=True, slots=True)
class Condition:
    experiment: str
    label: str
    entries: tuple[Rule, ...] = ()
    """Rules planted in each grammar."""
    support: Parameters | None = None
    query: Parameters | None = None
    """What its episodes are sampled under; None where they come from files."""
    decoder_cap: int | None = None

    def cap_for(self, episodes: Sequence[Episode]) -> int:
        """The most tokens that an answer may have."""
        longest, where = max((len(q.output), e.where) for e in episodes for q in e.queries)
        if self.decoder_cap is None:
            return _CAP_MARGIN + max(longest, self.query.output_lengths[-1] if self.query else 0)
        if not longest <= self.decoder_cap <= MAX_OUTPUT_TOKENS + _CAP_MARGIN:
            raise UserError(
                f"decoder_cap is {self.decoder_cap}, and {where} has a target of {longest} tokens. "
                f"Set it between {longest} and {MAX_OUTPUT_TOKENS + _CAP_MARGIN}, or leave it out."
            )
        return self.decoder_cap
