import pytest

from stepscope.launch.hooks.cycles import OptimizerCycles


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
