"""What keeps the virtual GPU from being built. It runs in tests/cuda."""

import sys

import pytest

from stepscope import StepscopeError
from stepscope.virtual_gpu import VirtualGpu


@pytest.fixture
def torch_of(tmp_path, monkeypatch):
    """Puts a package that is named torch, and has only its version, before the real one."""

    def install(version, cuda):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").touch()
        (tmp_path / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    return install


@pytest.mark.parametrize(("version", "cuda"), [("2.13.0+cpu", None), ("2.7.0+cu118", "11.8")])
def test_another_build_of_torch(torch_of, version, cuda):
    torch_of(version, cuda)
    with pytest.raises(StepscopeError, match=r"CUDA 12 or 13, and this one is 2\..*from PyPI"):
        VirtualGpu().environment()


def test_no_compiler(torch_of, monkeypatch):
    torch_of("2.14.1", "13.0")
    monkeypatch.setattr("stepscope.virtual_gpu._HEADERS", ())
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(StepscopeError, match="there is no no-such-cc: install gcc"):
        VirtualGpu().environment()


def test_another_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(StepscopeError, match="needs Linux, and this is darwin"):
        VirtualGpu().environment()


def test_an_unknown_model():
    with pytest.raises(StepscopeError, match=r"no virtual MI300X; choose from: .*H100 PCIe"):
        VirtualGpu("MI300X").environment()
