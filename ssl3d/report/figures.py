"""What the report draws: scores against dataset size, labels and samples seen, probe curves and pictures."""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ssl3d.report.arms import Arm, Label
from ssl3d.report.charts import Line, Sheet
from ssl3d.report.intervals import Sample
from ssl3d.report.study import Protocol, Study
from ssl3d.report.tables import Table
from ssl3d.runs.lineage import samples_seen, without_step
from ssl3d.runs.naming import grouped
from ssl3d.runs.outcomes import Outcome, noting
from ssl3d.runs.versions import Version

PROBE = "probe/linear_accuracy"


def against_size(table: Table) -> Sheet | None:
    """Return a chart for each encoder and family of datasets, such as simpleshape-1k and simpleshape-10k."""
    samples = {arm: cell.sample for arm, cell in table.cells.items() if cell.sample}
    sized = [arm for arm in samples if arm.settings.get("data.shapes")]
    charts = {}
    for title, arms in grouped(
        sized, lambda x: f"{x.encoder} on {re.sub(r'-[0-9.]+[km]?$', '', x.dataset)}"
    ).items():
        sizes = {arm.settings["data.shapes"] for arm in arms}
        if len(sizes) > 1:
            methods = grouped(arms, lambda arm: str(arm.method))
            controls = dict.fromkeys(arm.control for arm in arms)
            charts[title] = [
                *(
                    Line(str(x.method), dict.fromkeys(sizes, samples[x]), True)
                    for x in controls
                    if x in samples
                ),
                *(
                    Line(name, {x.settings["data.shapes"]: samples[x] for x in of})
                    for name, of in methods.items()
                ),
            ]
    title = f"{table.protocol.title}: {table.metric}"
    return (
        Sheet(title, "pretraining shapes", charts, True, 100 if table.is_percent else 1) if charts else None
    )


def against_labels(tables: list[Table]) -> Iterator[Sheet]:
    """Yield a sheet for each task that was run with several fractions of the labels."""

    def task(table: Table) -> tuple[str, str]:
        name = re.sub(r"-[\d.]+pct", "", table.protocol.title)
        return f"{name}: {table.metric}", table.protocol.example.result.get("fingerprint", "")

    for (title, _), fractions in grouped(tables, task).items():
        if len(fractions) < 2:
            continue
        curves: dict[Arm, dict[float, Sample]] = defaultdict(dict)
        for table in fractions:
            percent = 100 * table.protocol.example.record.settings.get("labels", 1)
            for arm, cell in table.cells.items():
                if cell.sample:
                    curves[arm][percent] = cell.sample
        charts = {}
        trained = [arm for arm in curves if not arm.is_control] or list(curves)
        for chart, arms in grouped(trained, lambda arm: f"{arm.encoder} on {arm.dataset}").items():
            shown = [*dict.fromkeys(arm.control for arm in arms), *arms]
            charts[chart] = [Line(str(x.method), curves[x], x.is_control) for x in shown if x in curves]
        yield Sheet(title, "% of the labels", charts, logarithmic=True)


def against_samples(study: Study) -> Iterator[Sheet]:
    """Yield a sheet for each protocol under which snapshots were scored. A curve ends in the run's model."""

    def task(protocol: Protocol) -> tuple[str, Version]:
        return without_step(protocol.example.record), protocol.example.version

    for key, steps in grouped(study.snapshots, task).items():
        metric = next(iter(steps[0].example.scores), None)
        arms = {arm for protocol in steps for arm in protocol.done}
        curves: dict[Arm, dict[float, Sample]] = defaultdict(dict)
        for protocol in [*steps, *(x for x in study.protocols if task(x) == key)]:
            for arm in (arm for arm in protocol.done if arm in arms):
                if metric and (scores := protocol.scores(arm, metric)):
                    seed = min(scores)
                    samples = samples_seen(arm.runs[seed].record, protocol.done[arm][seed].record)
                    curves[arm][samples] = Sample.of(scores.values())
        charts = {
            chart: [Line(str(arm.method), curves[arm]) for arm in members]
            for chart, members in grouped(curves, lambda arm: f"{arm.encoder} on {arm.dataset}").items()
        }
        if charts:
            title = f"{Label(key[0], steps[0].packing)}: {metric}"
            yield Sheet(title, "samples seen", charts, scale=1 if metric == "silhouette" else 100)


def probe_curves(study: Study) -> Sheet | None:
    charts = defaultdict(list)
    for arm in study.arms:
        runs = list(arm.runs.values())
        finished = [
            run for run in runs if run.result
        ] or runs  # or a curve would end where the slowest seed is
        for probed, seeds in grouped(
            finished, lambda x: x.record.settings.get("monitor", {}).get("dataset")
        ).items():
            curves = [curve for run in seeds if (curve := _probes(run, study.problems))]
            steps = set.intersection(*map(set, curves)) if curves else set()
            if steps:
                title = f"{arm.encoder} on {arm.dataset}" + (f", probed on {probed}" if probed else "")
                mean = {step: Sample.of([curve[step] for curve in curves]) for step in steps}
                charts[title].append(Line(str(arm.method), mean))
    return Sheet("Linear probe on held-out training shapes", "step", charts) if charts else None


def _probes(run: Outcome, problems: list[str]) -> dict[float, float]:
    with noting(problems):
        return {x.step: x.metrics[PROBE] for x in run.folder.log.read(PROBE) if PROBE in x.metrics}
    return {}


class Picture(NamedTuple):
    caption: str
    source: str


def pictures_of_leader(table: Table, problems: list[str]) -> list[Picture]:
    """Return the pictures of the leader and of its control, at the leader's lowest seed."""
    done, best = table.protocol.done, table.example.arm
    seed = min(done[best])
    arms = [arm for arm in (best, best.control) if arm and seed in done.get(arm, {})]
    return [
        picture for arm in arms for picture in _pictures(done[arm][seed], f"{arm}, seed {seed}", problems)
    ]


def pictures_of_pretexts(study: Study) -> list[Picture]:
    """Return the picture of one run for each pretext."""
    runs = {arm.pretext.name: run for arm in reversed(study.arms) for run in arm.runs.values() if run.result}
    return [x for _, run in sorted(runs.items()) for x in _pictures(run, run.record.name, study.problems)]


def _pictures(outcome: Outcome, of: str, problems: list[str]) -> list[Picture]:
    with noting(problems):
        return [
            Picture(f"{path.stem}: {of}", f"data:image/png;base64,{b64encode(path.read_bytes()).decode()}")
            for path in sorted(outcome.folder.pictures.glob("*.png"))
        ]
    return []
