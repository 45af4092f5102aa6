"""The `rollout` finding: reinforcement learning spends its time making the data."""

from collections.abc import Iterator

from stepscope.analysis.findings.finding import USUAL_SHARES, Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.iteration import UPDATE, Iteration
from stepscope.common.markers import REWARD, ROLLOUT, WEIGHT_SYNC
from stepscope.common.records.log_events import RolloutSetup
from stepscope.common.text import format_ms, format_rate

_LEAST_SHARE = 0.2
_SCORERS = 4
_SHARES = {"reuse_rollouts": Shares(0.75, 1, 1.15), "vllm": Shares(0.4, 1, 1.3)}
_OFF_POLICY = "Changes learning: the later updates are off-policy."
_VLLM = Fix(
    "vllm",
    'Generate with vLLM: GRPOConfig(use_vllm=True, vllm_mode="colocate"). Changes the samples.',
    "Generating with vLLM",
)
_OVERLAP = Fix(
    "overlap_rollouts",
    "Start the next rollout before the update, and ray.get it afterwards. Changes learning: the "
    "data is one step old.",
    "Generating during the update",
)
_PARALLEL_REWARDS = Fix(
    "parallel_rewards",
    f"Score the completions side by side, in a pool of {_SCORERS} processes, or in one batch if a "
    "model scores them.",
    "Scoring side by side",
)


def find(job: Job) -> Iterator[Finding]:
    if not (iteration := job.iteration):
        return
    parts = iteration.parts_ms
    step_ms = sum(parts.values())
    making = {name: parts[name] for name in (ROLLOUT, REWARD, WEIGHT_SYNC) if name in parts}
    if not making or sum(making.values()) < _LEAST_SHARE * step_ms:
        return
    most, chief = max((ms, name) for name, ms in making.items())
    fix, saving, assumption = _fix(job, iteration, making, chief)
    evidence = [f"{name} {format_ms(ms)}" for name, ms in parts.items() if name != chief]
    if (rate := iteration.generated_tokens_per_s) and ROLLOUT in parts:
        evidence.append(f"{format_rate(rate * step_ms / parts[ROLLOUT])} tokens/s while generating")
    yield Finding(
        kind="rollout",
        ranks=[log.rank for log in job.logs],
        saving_ms=saving,
        message=f"The {chief} takes {format_ms(most)} a step ({most / step_ms:.0%}).",
        evidence=evidence,
        fix=fix,
        details=iteration,
        assumption=assumption,
        problem=f"the {' and '.join(n for n, ms in making.items() if ms > 0.02 * step_ms)}",
        shares=_SHARES.get(fix.id, USUAL_SHARES),
        lost_ms=max(sum(making.values()), saving),
        metered=True,
    )


def _outside_updates_ms(iteration: Iteration) -> float:
    return sum(ms for name, ms in iteration.parts_ms.items() if name != UPDATE)


def _fix(
    job: Job, iteration: Iteration, making: dict[str, float], chief: str
) -> tuple[Fix, float, str]:
    """Returns the fix, its gain, and what that assumes."""
    setups = [e.details for each in job.logs[0].attempts for e in each.events_of(RolloutSetup)]
    if chief == REWARD:
        gain = making[REWARD] * (1 - 1 / _SCORERS)
        return _PARALLEL_REWARDS, gain, f"{_SCORERS} scorers run at once, each with a core"
    if chief == ROLLOUT and setups and not setups[-1].uses_vllm and job.logs[0].device:
        return _VLLM, making[ROLLOUT] * 2 / 3, "vLLM generates three times as fast"
    halved = _outside_updates_ms(iteration) / 2  # the wait between actors is for each rollout too
    hidden = min(making.get(ROLLOUT, 0), iteration.parts_ms.get(UPDATE, 0))
    if iteration.is_apart and hidden > halved / 2:
        return _OVERLAP, hidden, "the actors do not compete for a device"
    how = f": set num_iterations={2 * setups[-1].num_iterations}" if setups else ""
    text = f"Train on each rollout twice as often{how}. {_OFF_POLICY}"
    fix = Fix("reuse_rollouts", text, "Using each rollout twice")
    return fix, halved, "there are half as many rollouts for the same updates"
