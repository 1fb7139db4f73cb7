"""A learner that induces a synchronous grammar from pairs alone. `induce` lists its stages."""

from mlc_lab.induction.grammar import InducedGrammar
from mlc_lab.induction.learning import held_out_accuracy, induce

__all__ = ["InducedGrammar", "held_out_accuracy", "induce"]
