"""A learner that induces a synchronous grammar from pairs alone. `induce` lists its stages."""

from mlc_lab.induction.grammar import InducedGrammar
from mlc_lab.induction.learning import Fit, Induced, held_out_fit, induce

__all__ = ["Fit", "Induced", "InducedGrammar", "held_out_fit", "induce"]
