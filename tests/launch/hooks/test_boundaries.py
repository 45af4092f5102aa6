import pytest

from stepscope.launch.hooks.boundaries import BATCH, FORWARD, Iterations, OptimizerCycles


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param("a|a|a|", id="one"),
        pytest.param("a|bab|ab|ab|", id="two"),
        pytest.param("a|bcabc|abc|", id="three"),
        pytest.param("d|d|d|gd|d|d|gd|d|", id="critic three times a generator"),
        pytest.param("a|a|xa|a|a|xa|", id="a rare extra after"),
        pytest.param("a|a|bbb|b|b|", id="a replaced optimizer"),
    ],
)
def test_steps_end_after_the_last_regular_optimizer(expected):
    cycles = OptimizerCycles()
    found = "".join(name + "|" * cycles.ends_step(name) for name in expected.replace("|", ""))
    assert found == expected


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param(".d|g.d.|d|.d|g.d|", id="a maker that only the first round has"),
        pytest.param(".d|.g.d.g|.d.g|", id="a batch for each network"),
    ],
)
def test_a_batch_ends_the_step_of_an_optimizer_that_skips_its_turn(expected):
    cycles, found = OptimizerCycles(), ""
    for name in expected.replace("|", ""):
        found += name + "|" * (cycles.batch_ends_step() if name == "." else cycles.ends_step(name))
    assert found == expected


def test_an_optimizer_for_each_parameter_is_not_compared_with_all_the_others():
    compared = []

    class Optimizer:
        __hash__ = object.__hash__

        def __eq__(self, other):
            compared.append(other)
            return self is other

    cycles, optimizers = OptimizerCycles(), [Optimizer() for _ in range(100)]

    assert sum(cycles.ends_step(each) for each in 3 * optimizers) == 3
    assert len(compared) <= 300


SIGNS = {"b": BATCH, "f": FORWARD, "r": "a rollout", "l": "logging", "e": "an evaluation"}


def steps_of(loop):
    """`loop` has a letter for each sign and "u" for each update. "|" is put where a step ends."""
    iterations, now, evaluated, marked = Iterations(), 0, False, ""
    for letter in loop:
        now += {"r": 10, "e": 10, "u": 1}.get(letter, 0)
        evaluated |= letter == "e"
        if letter != "u":
            marked += "|" * iterations.note(SIGNS[letter]) + letter
            continue
        if iterations.learning:
            iterations.learn(now, evaluated)
        marked += "u" + "|" * iterations.ends_step()
        evaluated = False
    return marked


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param("bfu|bfu|bfu|", id="plain"),
        pytest.param("bfu|fu|bfufu|bfufu|", id="two updates a batch"),
        pytest.param("bbbu|u|u|bbbu|u|u|", id="batches that are read ahead"),
        pytest.param("fu|u|fuu|fuu|", id="an update for each parameter group"),
        pytest.param("ru|u|u|ruuu|ruuu|", id="rollouts"),
        pytest.param("ru|u|u|ruuu|ru|ruuu|", id="an iteration stops early"),
        pytest.param("ru|u|ruu|uruu|uruu|", id="a short first iteration"),
        pytest.param("bu|u|buu|uu|uu|", id="batches come from a cache later"),
        pytest.param("ru|ru|ru|", id="a teacher in every step"),
        pytest.param("lu|u|u|lu|u|u|lu|", id="quick logging"),
        pytest.param("eu|u|u|eu|u|u|eu|", id="evaluation"),
        pytest.param("u|u|ru|u|ru|u|ru|", id="samples, but none before the first update"),
        pytest.param("rbu|bu|bu|rbu|bu|", id="samples, between batches"),
        pytest.param("b" + "u|" * 100 + "bu|u|", id="a shard of the data"),
    ],
)
def test_updates_are_one_step_only_where_the_loop_shows_it(expected):
    assert steps_of(expected.replace("|", "")) == expected
