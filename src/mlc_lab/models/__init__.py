"""Networks, their decoding and their checkpoints. These names are for your own architecture."""

from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.attention import HookPoint
from mlc_lab.models.sites import Site
from mlc_lab.models.symbols import padded

__all__ = ["Architecture", "HookPoint", "ModelConfig", "Site", "padded"]
