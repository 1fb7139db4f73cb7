"""Networks, their decoding and their checkpoints. These names are for your own architecture."""

from mlc_lab.core.learner import Answer
from mlc_lab.models.architecture import Architecture, ModelConfig, TrainingEpisode
from mlc_lab.models.layers import HookPoint, Site
from mlc_lab.models.symbols import padded

__all__ = [
    "Answer",
    "Architecture",
    "HookPoint",
    "ModelConfig",
    "Site",
    "TrainingEpisode",
    "padded",
]
