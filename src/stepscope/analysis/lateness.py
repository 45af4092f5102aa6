"""How long each rank kept the others waiting, step by step."""

import polars as pl

from stepscope.analysis.job import Job

CAUSES = ("input", "compute", "gc", "host")


def of_traces(job: Job) -> pl.DataFrame:
    """A row a rank and step: `time`, each of CAUSES, and `late`, in ns. Empty if nobody waits."""
    rows = job.matching.rows.drop_nulls("instance")
    if rows.is_empty() or "compute" not in job.steps.columns:
        return pl.DataFrame()
    # A wait that compute hides costs nothing.
    rows = rows.with_columns(felt=pl.min_horizontal("wait", "exposed"))
    is_last = pl.col("start") == pl.col("start").max()
    blamed = rows.group_by("instance").agg(
        pl.col("rank", "counted_step").filter(is_last).first(),
        late=pl.col("felt").filter(~is_last).median().fill_null(0),
    )
    late = blamed.group_by("rank", step="counted_step").agg(pl.col("late").sum())
    steps = job.steps.filter(pl.col("rank").is_in(rows["rank"].unique().implode()))
    # Several captures may number their steps alike; those are then judged together.
    steps = steps.group_by("rank", "step").agg(pl.col("time", *CAUSES).mean(), repeats=pl.len())
    return steps.join(late, on=["rank", "step"], how="left").with_columns(
        late=pl.col("late").fill_null(0) / pl.col("repeats"), host=pl.col("host") - pl.col("gc")
    )
