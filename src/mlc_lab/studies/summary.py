"""From each seed's measurements to means, with intervals that take the seed as the unit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from scipy import optimize, stats

from mlc_lab.evaluation.defaults import STORED_DIGITS
from mlc_lab.studies.study import DIVERGED, Job, Mean, Outcome, StudyConfig

_POWER = 0.8


def run_rows(outcomes: Mapping[Job, Outcome]) -> list[dict[str, object]]:
    return [
        {
            **{"arm": job.arm, "seed": job.seed, "split": split, "metric": metric},
            **{"value": round(value, STORED_DIGITS), "steps": outcome.steps},
            **{"seconds": round(outcome.seconds, 1), "cpu_seconds": round(outcome.cpu_seconds, 1)},
        }
        for job, outcome in outcomes.items()
        for split, metric, value in outcome.measurements
    ]


def summarise(outcomes: Mapping[Job, Outcome], config: StudyConfig) -> list[Mean]:
    values: dict[tuple[str, str], dict[str, dict[Job, float]]] = defaultdict(dict)
    for job, outcome in outcomes.items():
        for split, metric, value in outcome.measurements:
            values[split, metric].setdefault(job.arm, {})[job] = value
    published = {(p.arm, p.split, p.metric): p.value for p in config.published}
    means = []
    for (split, metric), by_arm in values.items():
        for arm, by_job in by_arm.items():
            other = config.baselines.get(arm, config.baseline)
            baseline = {job.seed: v for job, v in by_arm.get(other or "", {}).items()}
            own = list(by_job.values())
            leads = [v - baseline[job.seed] for job, v in by_job.items() if job.seed in baseline]
            is_compared = bool(leads) and arm != other and metric != DIVERGED.metric
            low, high = seed_interval(own)
            lead_low, lead_high = seed_interval(leads) if is_compared else (None, None)
            means.append(
                Mean(
                    *(arm, split, metric),
                    seeds=len(own),
                    mean=round(fmean(own), STORED_DIGITS),
                    sd=round(stdev(own), STORED_DIGITS) if own[1:] else None,
                    ci_low=low,
                    ci_high=high,
                    lead=round(fmean(leads), STORED_DIGITS) if is_compared else None,
                    lead_ci_low=lead_low,
                    lead_ci_high=lead_high,
                    published=published.get((arm, split, metric)),
                    steps=round(fmean(outcomes[job].steps for job in by_job)),
                    cpu_seconds=round(fmean(outcomes[job].cpu_seconds for job in by_job), 1),
                    baseline=other if is_compared else None,
                    detectable_lead=detectable_lead(leads) if is_compared else None,
                )
            )
    return means


def seed_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's 95% interval for the mean. It knows no bounds, so it may pass 0 or 1.

    >>> seed_interval([0.1, 0.2, 0.3]), seed_interval([0.5])
    ((-0.048414, 0.448414), (None, None))
    """
    if len(values) < 2:
        return None, None
    reach = float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return round(fmean(values) - reach, STORED_DIGITS), round(fmean(values) + reach, STORED_DIGITS)


def detectable_lead(leads: Sequence[float]) -> float | None:
    """The true lead whose interval would lie above 0 in 80% of studies of this size and spread.

    Leads that all agree, as when every run scores 0, tell nothing of the spread.

    >>> detectable_lead([-0.1, -0.1, 0, 0.1, 0.1]), detectable_lead([0.5]), detectable_lead([0, 0])
    (0.1682, None, None)
    """
    if len(set(leads)) < 2:
        return None
    freedom = len(leads) - 1
    critical = stats.t.ppf(0.975, freedom)
    shift = optimize.brentq(lambda s: stats.nct.sf(critical, freedom, s) - _POWER, 0, 20)
    return round(float(shift * stdev(leads) / len(leads) ** 0.5), STORED_DIGITS)
