"""Is this learner really compositional, or does it only score well?

The public names are those in docs/reference.md. Everything else may change.
"""

from mlc_lab.base.errors import UserError
from mlc_lab.data.episodes import Task
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.grammar.examples import Example, Words
from mlc_lab.learners.protocol import Learner, NoAnswer

__all__ = ["Example", "Learner", "NoAnswer", "Task", "UserError", "Vocabulary", "Words"]
