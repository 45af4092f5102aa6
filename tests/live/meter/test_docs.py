import pytest
from support.manual import examples


@pytest.mark.parametrize("section", ["Meter a training loop", "Amounts"])
def test_the_examples_run(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples("meter.md", section=section)
    exec(example, {})
