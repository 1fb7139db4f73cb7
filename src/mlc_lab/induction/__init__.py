"""A learner that induces a synchronous grammar from pairs alone. `induce` lists its stages."""

from mlc_lab.induction.grammar import InducedGrammar
from mlc_lab.induction.learning import Fit, held_out_fit, induce

__all__ = ["Fit", "InducedGrammar", "held_out_fit", "induce"]
