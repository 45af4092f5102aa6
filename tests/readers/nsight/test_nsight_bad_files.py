import gzip
import sqlite3
import tempfile
from contextlib import closing

import pytest
from support.nsight_files import Export

from stepscope.common.errors import ForeignFileError, InputError
from stepscope.readers import nsight
from stepscope.readers.source import Source


@pytest.fixture
def export():
    export = Export()
    for step in range(300):
        export.kernel("gemm", 10 * step, 10 * step + 5, 1)
    return export


def refuse(path, cause):
    assert nsight.recognises(path, Source(path).head())
    with pytest.raises(InputError, match=cause) as raised:
        nsight.read(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert "\n" not in str(raised.value)
    return raised.value


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:50], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: gzip.compress(data)[:-30], "cut short"),
        (lambda data: data[:-4096] + b"\xff" * 4096, "damaged"),
        (lambda data: data[:100] + bytes(len(data) - 100), "damaged"),
        (lambda data: data[200:], "damaged"),
        (lambda data: data.replace(b"globalPid", b"globalXid"), "damaged"),
        (lambda data: data.replace(b"correlationId", b"correlationXd"), "damaged"),
        (lambda data: data.replace(b"CREATE", b"CR\xffATE"), "damaged"),
        (lambda data: data.replace(b"3.24.8", b"3.11.0"), "schema 3.11.*export its .nsys-rep"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "neither an Nsight"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, export, spoil, cause):
    path = export.write(tmp_path / "report.sqlite")
    path.write_bytes(spoil(path.read_bytes()))
    assert type(refuse(path, cause)) is InputError


def test_values_of_the_wrong_type(tmp_path, export):
    export.kernel("gemm", 0, 5, 1, stream="seven")
    refuse(export.write(tmp_path / "report.sqlite"), "damaged.*KERNEL")


def test_a_foreign_database(tmp_path):
    path = tmp_path / "mlflow.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE runs (id)")
    assert type(refuse(path, "no Nsight Systems export")) is ForeignFileError


def test_a_failed_capture_quotes_nsight_but_no_variable(tmp_path):
    export = Export()
    export.add("DIAGNOSTIC_EVENT", severity=2, text="No CUDA events\ncollected.")
    export.add("DIAGNOSTIC_EVENT", severity=3, text="CUDA saw TOKEN=hunter2")
    error = refuse(export.write(tmp_path / "report.sqlite"), '"No CUDA events collected."')
    assert "hunter2" not in str(error)


def test_a_report_without_nsys_gives_the_command(tmp_path, monkeypatch):
    path = tmp_path / "my run.nsys-rep"
    path.write_bytes(nsight.REPORT_MAGIC)
    monkeypatch.setenv("PATH", "")
    refuse(path, r"nsys export -t sqlite -o '\S+my run.sqlite' '\S+my run.nsys-rep'")


def test_a_report_that_nsys_cannot_export(tmp_path, nsys):
    path = tmp_path / "cut.nsys-rep"
    path.write_bytes(nsight.REPORT_MAGIC + bytes(100))
    refuse(path, "nsys could not export it")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_reading_leaves_nothing_behind(tmp_path, export, monkeypatch, pack):
    path = export.write(tmp_path / "plain").rename(tmp_path / "50% of #1?mode=rw")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    data = pack(path.read_bytes())
    path.write_bytes(data)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    (trace,) = nsight.read(path)

    assert len(trace.device) == 300
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], data)
