"""The experiment: regress two sprites from a part of the cube, and test on all of it."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mlc_lab.base import atomic
from mlc_lab.base.errors import naming
from mlc_lab.evaluation.tables import Row, as_csv, read_csv
from mlc_lab.models.devices import choose_device
from mlc_lab.report.images import image_files
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, Request, Study
from mlc_lab.studies.support import figures
from mlc_lab.studies.support.config import SupportConfig
from mlc_lab.studies.support.coverage import check_compositional_support
from mlc_lab.studies.support.networks import build_network, count_parameters
from mlc_lab.studies.support.regression import Progress, fit, predict, r_squared
from mlc_lab.studies.support.sprites import SLOTS, draw_scenes, draw_sprites
from mlc_lab.studies.support.sufficiency import check_sufficient_support
from mlc_lab.studies.support.supports import (
    Latents,
    composition_of,
    generator,
    sample_cube,
    sample_support,
)
from mlc_lab.studies.support.verdicts import Verdict
from mlc_lab.studies.support.views import Views, look_at

_STATE, _CHECKS, _VIEWS = "training.state", "checks.csv", "views.npz"
_POINTS_SHOWN = 1500
_log = logging.getLogger(__name__)


class SupportStudy(Study):
    Config = SupportConfig
    config: SupportConfig

    def __init__(self, config: SupportConfig, request: Request) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)

    def run(self, job: Job) -> Outcome:
        config, arm = self.config, self.config.arms[job.arm]
        compose, train = composition_of(arm), self._training_latents(job)
        held_out = sample_support(arm, config.test_points, generator(job.seed, "held out"))
        cube = sample_cube(config.test_points, generator(job.seed, "cube"))
        self._check(job, train, cube)
        with naming(str(job)):
            network, progress = self._train(job, train)
        measurements = []
        for split, latents in (("in_distribution", held_out), ("cube", cube)):
            images = draw_scenes(latents, compose, config.resolution)
            score = r_squared(predict(network, latents), images)
            measurements.append(Measurement(split, "r2", score))
        look_at(network, compose, held_out, cube, images).write(self.folder_of(job) / _VIEWS)
        return Outcome(measurements, *progress)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        checks = [row for job in outcomes for row in read_csv(self.folder_of(job) / _CHECKS)]
        views: dict[str, list[Views]] = {}
        for job in outcomes:
            views.setdefault(job.arm, []).append(Views.read(self.folder_of(job) / _VIEWS))
        rng = partial(generator, self.config.seeds[0], "shown")
        supports = {
            name: sample_support(arm, _POINTS_SHOWN, rng()).numpy()
            for name, arm in self.config.arms.items()
        }
        errors = {arm: np.mean([v.errors for v in own], axis=0) for arm, own in views.items()}
        verdicts = {arm: _in_words([row for row in checks if row["arm"] == arm]) for arm in views}
        drawn = {
            "r2": figures.scores_figure(means),
            "supports": figures.supports_figure(supports, verdicts),
            "images": figures.images_figure({arm: own[0] for arm, own in views.items()}),
            "errors": figures.errors_figure(errors),
        }
        files = {_CHECKS: as_csv(checks)}
        for name, figure in drawn.items():
            files |= image_files(figure, name)
        return files

    def notes(self) -> list[str]:
        sizes = {arm.model: count_parameters(arm, self.config) for arm in self.config.arms.values()}
        parameters = ", ".join(f"{model} {count:,}" for model, count in sizes.items())
        side, seen = self.config.resolution, self.config.steps * self.config.batch_size
        scale = (
            f"This run: {self.config.training_points:,} images of {side}x{side} for "
            f"{seen / self.config.training_points:,.1f} epochs. Parameters: {parameters}."
        )
        return [*super().notes(), scale, f"{_CHECKS} says which conditions each arm meets."]

    def _training_latents(self, job: Job) -> Latents:
        rng = generator(job.seed, "train")
        return sample_support(self.config.arms[job.arm], self.config.training_points, rng)

    def _train(self, job: Job, latents: Latents) -> tuple[nn.Module, Progress]:
        arm = self.config.arms[job.arm]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(generator(job.seed, "weights").initial_seed())
            network = build_network(arm, self.config).to(self._device)
        images = draw_scenes(latents, composition_of(arm), self.config.resolution)
        state_file = self.folder_of(job) / _STATE
        return network, fit(network, latents, images, self.config, job.seed, state_file)

    def _check(self, job: Job, train: Latents, cube: Latents) -> None:
        settings = self.config.checks
        verdicts: dict[str, Verdict[Any]] = {
            "compositional": check_compositional_support(train, cube, tolerance=settings.distance),
            "sufficient": check_sufficient_support(
                train,
                composition_of(self.config.arms[job.arm]),
                partial(draw_sprites, resolution=settings.resolution),
                tolerance=settings.singular_value,
                max_values=settings.values,
            ),
        }
        rows = []
        for condition, verdict in verdicts.items():
            _log.info("  %s", str(verdict).partition("\n")[0])
            for slot, name in enumerate(SLOTS):
                failures = [failure for failure in verdict.failures if failure.slot == slot]
                rows.append(
                    {"arm": job.arm, "seed": job.seed, "condition": condition, "slot": name}
                    | {"tolerance": verdict.tolerance, "values": verdict.values[slot]}
                    | {"examined": verdict.examined[slot], "failing": len(failures)}
                    | {"worst": str(failures[0]) if failures else ""}
                )
        atomic.write_bytes(self.folder_of(job) / _CHECKS, as_csv(rows))


def _in_words(checks: Sequence[Row]) -> str:
    """One arm's verdicts, over its seeds."""
    seeds, lines = {row["seed"] for row in checks}, []
    for condition in dict.fromkeys(row["condition"] for row in checks):
        failed = {r["seed"] for r in checks if r["condition"] == condition and int(r["failing"])}
        some = f" in {len(failed)} of {len(seeds)} seeds" * (failed != seeds)
        lines.append(f"{condition} support: {f'FAILS{some}' if failed else 'passes'}")
    return "\n".join(lines)
