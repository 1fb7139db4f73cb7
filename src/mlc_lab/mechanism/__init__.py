"""Level 3: what a network holds inside. These names read and replace its activations."""

from mlc_lab.mechanism.inspector import Activation, Inspector
from mlc_lab.mechanism.passes import Token

__all__ = ["Activation", "Inspector", "Token"]
