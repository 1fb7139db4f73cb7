"""Level 3: what a network holds inside. These names read and replace its activations."""

from mlc_lab.mechanism.passes import Activation, Inspector, Token

__all__ = ["Activation", "Inspector", "Token"]
