"""The experiment: regress two sprites from a part of the cube, and test on all of it."""

import io
import logging
import math
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import nn

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError, naming
from mlc_lab.evaluation.tables import Record, as_csv, read_csv
from mlc_lab.models.devices import choose_device
from mlc_lab.reporting.plots import COLOURS, arms_figure, image_files
from mlc_lab.studies.study import Job, Mean, Measurement, Outcome, Study, StudyRequest, by_measure
from mlc_lab.studies.support.checks import (
    SupportVerdict,
    check_compositional_support,
    check_sufficient_support,
)
from mlc_lab.studies.support.networks import (
    BACK_ANCHOR,
    FRONT_ANCHORS,
    SLOTS,
    Composition,
    Latents,
    Progress,
    Scenes,
    SupportConfig,
    build_network,
    composition_of,
    count_parameters,
    draw_scenes,
    draw_sprites,
    fit,
    generator,
    predict,
    r_squared,
    relative_errors,
    sample_cube,
    sample_support,
)

# What the figures show of one trained network, so that they can be drawn without its weights.

# In steps of 0.05, which meet the anchors.
_GRID = 21
_TRAINING_IMAGES, _CUBE_IMAGES = 3, 8


class Views(NamedTuple):
    true: UInt8[np.ndarray, "point row column channel"]
    predicted: UInt8[np.ndarray, "point row column channel"]
    is_in_distribution: Bool[np.ndarray, " point"]
    errors: Float[np.ndarray, "back_x front_x"]

    def write(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **self._asdict())
        atomic.write_bytes(path, content.getvalue())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return cls(**arrays)
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
            raise UserError(
                f"{path} is missing or damaged. Remove its folder, and that run starts anew."
            ) from None


def make_views(
    network: nn.Module, compose: Composition, held_out: Latents, cube: Latents, cube_images: Scenes
) -> Views:
    """Draw example images and the plane of errors. Examples are chosen by index, not by score."""
    resolution = cube_images.shape[-1]
    spread = torch.linspace(0, len(held_out) - 1, _TRAINING_IMAGES).long()
    examples, plane = torch.cat([held_out[spread], cube[:_CUBE_IMAGES]]), _plane()
    true = draw_scenes(plane, compose, resolution)
    return Views(
        true=_as_pixels(draw_scenes(examples, compose, resolution)),
        predicted=_as_pixels(predict(network, examples)),
        is_in_distribution=np.arange(len(examples)) < _TRAINING_IMAGES,
        errors=relative_errors(predict(network, plane), true, cube_images).view(_GRID, -1).numpy(),
    )


def _plane() -> Latents:
    """Make a grid over both sprites' x, with their other latents at the first anchors."""
    latents = torch.tensor([FRONT_ANCHORS[0], BACK_ANCHOR]).repeat(_GRID, _GRID, 1, 1)
    xs = torch.linspace(0, 1, _GRID)
    latents[:, :, 0, 0], latents[:, :, 1, 0] = xs, xs[:, None]
    return latents.flatten(0, 1)


def _as_pixels(images: Scenes) -> UInt8[np.ndarray, "point row column channel"]:
    return (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).numpy()


# The supports, the images, the errors and the scores of the support study.

_SPLITS = {"in_distribution": "In distribution", "cube": "Whole cube"}
_COLUMNS = 3
_ERROR_RANGE = (1e-3, 3.0)


def scores_figure(outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Figure:
    panels = {_SPLITS[split]: seeds for (split, _), seeds in by_measure(outcomes).items()}
    quoted = {
        title: {m.arm: m.published for m in means if m.split == split and m.published is not None}
        for split, title in _SPLITS.items()
    }
    key = "R². Blue is the mean, a dot a seed, and a cross the paper's figure, at another scale."
    return arms_figure(panels, [key], quoted, shares=())


def supports_figure(
    supports: Mapping[str, Float[np.ndarray, "point slot latent"]], verdicts: Mapping[str, str]
) -> Figure:
    figure, panels = _planes(list(supports), height=3.2)
    for axes, (arm, latents) in zip(panels, supports.items(), strict=True):
        front, back = latents[:, :, 0].T
        axes.scatter(front, back, s=2, color=COLOURS[0], linewidths=0, rasterized=True)
        axes.set_title(f"{arm}\n{verdicts[arm]}", fontsize="small")
        axes.set(xlim=(0, 1), ylim=(0, 1))
    figure.suptitle("Training points, by two of their ten latents")
    return figure


def errors_figure(errors: Mapping[str, Float[np.ndarray, "back_x front_x"]]) -> Figure:
    figure, panels = _planes(list(errors), height=2.7)
    scale = LogNorm(*_ERROR_RANGE)
    for axes, plane in zip(panels, errors.values(), strict=True):
        xs = np.linspace(0, 1, len(plane))
        mesh = axes.pcolormesh(xs, xs, plane, norm=scale, cmap="magma", rasterized=True)
    label = "Squared error / variance of the cube's images"
    figure.colorbar(mesh, ax=panels, label=label, extend="both", aspect=30, format="{x:g}")
    figure.suptitle("Error, with the other latents fixed")
    return figure


def images_figure(views: Mapping[str, Views]) -> Figure:
    figure = Figure(figsize=(8.5, 0.5 + 1.15 * len(views)), layout="compressed")
    is_seen = next(iter(views.values())).is_in_distribution
    groups = (is_seen, ~is_seen)
    widths = [int(group.sum()) for group in groups]
    rows = figure.subplots(len(views), len(groups), width_ratios=widths, squeeze=False)
    for row, (arm, view) in zip(rows, views.items(), strict=True):
        for axes, group in zip(row, groups, strict=True):
            axes.imshow(_sheet(view.true[group], view.predicted[group]), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
        side = view.true.shape[1]
        row[0].set_yticks([side / 2, 1.5 * side + 1], ["true", "predicted"], fontsize="small")
        row[0].tick_params(length=0)
        row[0].set_ylabel(arm.replace("_", "\n", 1), rotation=0, ha="right", va="center", size=9)
    for axes, title in zip(rows[0], _SPLITS.values(), strict=True):
        axes.set_title(title)
    return figure


def _planes(arms: Sequence[str], height: float) -> tuple[Figure, list[Axes]]:
    """Make a panel for each arm, with the two sprites' x on its axes."""
    columns, rows = min(len(arms), _COLUMNS), math.ceil(len(arms) / _COLUMNS)
    figure = Figure(figsize=(1 + 2.7 * columns, 0.4 + height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(arms))]
    for axes, arm in zip(panels, arms, strict=True):
        axes.set(xlabel="Front x", ylabel="Back x", aspect="equal")
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set_title(arm, fontsize="small")
    return figure, panels


def _sheet(
    *rows: UInt8[np.ndarray, "point row column channel"],
) -> UInt8[np.ndarray, "height width channel"]:
    framed = np.pad(np.stack(rows), [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in framed])


# The study

_STATE, _CHECKS, _VIEWS = "training.state", "checks.csv", "views.npz"
_POINTS_SHOWN = 1500
_log = logging.getLogger(__name__)


class SupportStudy(Study):
    Config = SupportConfig
    config: SupportConfig

    def __init__(self, config: SupportConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)

    def run(self, job: Job) -> Outcome:
        config, arm = self.config, self.config.arms[job.arm]
        compose = composition_of(arm)
        train = sample_support(arm, config.training_points, generator(job.seed, "train"))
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
        make_views(network, compose, held_out, cube, images).write(self.folder_of(job) / _VIEWS)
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
            "r2": scores_figure(outcomes, means),
            "supports": supports_figure(supports, verdicts),
            "images": images_figure({arm: own[0] for arm, own in views.items()}),
            "errors": errors_figure(errors),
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
        verdicts: dict[str, SupportVerdict[Any]] = {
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
                    {
                        "arm": job.arm,
                        "seed": job.seed,
                        "condition": condition,
                        "slot": name,
                        "tolerance": verdict.tolerance,
                        "values": verdict.values[slot],
                        "examined": verdict.examined[slot],
                        "failing": len(failures),
                        "worst": str(failures[0]) if failures else "",
                    }
                )
        atomic.write_bytes(self.folder_of(job) / _CHECKS, as_csv(rows))


def _in_words(checks: Sequence[Record]) -> str:
    """Put one arm's verdicts into words, over all its seeds."""
    seeds, lines = {row["seed"] for row in checks}, []
    for condition in dict.fromkeys(row["condition"] for row in checks):
        failed = {r["seed"] for r in checks if r["condition"] == condition and int(r["failing"])}
        some = f" in {len(failed)} of {len(seeds)} seeds" if failed != seeds else ""
        lines.append(f"{condition} support: {f'FAILS{some}' if failed else 'passes'}")
    return "\n".join(lines)
