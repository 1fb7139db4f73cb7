"""Networks, their decoding and their checkpoints. These names are for your own architecture."""

from mlc_lab.core.learner import Answer
from mlc_lab.models.architecture import Architecture, ModelConfig, TrainingEpisode, padded
from mlc_lab.models.layers import HookPoint, Site

__all__ = [
    "Answer",
    "Architecture",
    "HookPoint",
    "ModelConfig",
    "Site",
    "TrainingEpisode",
    "padded",
]
