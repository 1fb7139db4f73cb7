"""From an objective's name, or a user's `file.py:Class`, to the objective."""

from collections.abc import Callable

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import validate
from mlc_lab.base.user_code import import_class
from mlc_lab.training.grpo import PolicyLoss
from mlc_lab.training.maml import MetaLossOnEpisodes, MetaOptions
from mlc_lab.training.objectives import NextTokenLoss, Objective, Setup
from mlc_lab.training.rewards import Reward


def _grpo(setup: Setup) -> Objective:
    config, network = setup.config.grpo, setup.network
    assert config is not None
    batching = NextTokenLoss(setup.encoder, share_support=setup.config.share_support)
    return PolicyLoss(network, batching, config, Reward(config.reward, setup.primitives))


def _maml(setup: Setup) -> Objective:
    options = validate(MetaOptions, setup.config.objective_options, "objective_options")
    return MetaLossOnEpisodes(setup.supervised, options, setup.seed)


BUILT_IN: dict[str, Callable[[Setup], Objective]] = {
    "supervised": lambda setup: setup.supervised,
    "grpo": _grpo,
    "maml": _maml,
}


def look_up(name: str) -> Callable[[Setup], Objective]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"There is no objective {name!r}. {suggest(name, BUILT_IN)} "
            "Name your own as file.py:Class."
        )
    found = import_class(name)
    if not issubclass(found, Objective):
        raise UserError(f"{name} must be a subclass of mlc_lab.training.Objective.")
    if found.__abstractmethods__:
        raise UserError(f"{name} must define {' and '.join(sorted(found.__abstractmethods__))}.")
    return found
