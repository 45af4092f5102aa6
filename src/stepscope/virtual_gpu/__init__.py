"""CUDA with no device: torch's own CUDA build runs on it, while its kernels compute nothing.

This builds the library, and gives the environment in which a process finds it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import platformdirs

from stepscope.common import peaks
from stepscope.common.errors import StepscopeError, UsageError

MOST_DEVICES = 16
CONTEXT_BYTES = 500 << 20  # an assumption: real ones take 300 to 700 MiB
_MATMUL_SHARE = 0.65  # of the peak, so that MFU and the report are plausible
# By compute capability, from the CUDA Programming Guide: a multiprocessor's threads and shared KiB.
_MULTIPROCESSORS = {
    (7, 0): (2048, 96),
    (7, 5): (1024, 64),
    (8, 0): (2048, 164),
    (8, 6): (1536, 100),
    (8, 9): (1536, 100),
    (9, 0): (2048, 228),
    (10, 0): (2048, 228),
    (12, 0): (1536, 100),
}

LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")  # for Triton's linker, and for NVML's users
_SOURCES = Path(__file__).parent / "c"
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cupti.h", "cudnn_graph.h")
_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC")
# -Bsymbolic keeps its calls of its own functions from reaching NVIDIA's.
_LINKING = (f"-Wl,-soname,{LIBRARY},-Bsymbolic,--no-undefined", "-ldl", "-pthread")


@dataclass(frozen=True)
class VirtualGpu:
    name: str = "H100"  # a driver's string, or a short form
    devices: int = 1
    memory_bytes: int | None = None  # in place of the model's
    context_bytes: int = CONTEXT_BYTES
    overdraws: bool = False  # whether allocations succeed past that size
    paced: bool = True  # whether matmuls, copies and collectives take about their real time
    cupti_us: float | None = 0  # what a launch costs while CUPTI is attached; None for no CUPTI

    def environment(self) -> dict[str, str]:
        """This process's environment, for a child. The library is built first if need be."""
        if not 0 < self.devices <= MOST_DEVICES:
            raise UsageError(f"a virtual machine has 1 to {MOST_DEVICES} GPUs, not {self.devices}")
        settings = {f"STEPSCOPE_GPU_{key}": str(value) for key, value in self._settings().items()}
        folder = built_folder()
        return {
            **os.environ,
            **settings,
            "LD_PRELOAD": _before("LD_PRELOAD", LIBRARY),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", str(folder)),
            "TRITON_LIBCUDA_PATH": str(folder),
            # What autotuning chooses here is chance, and must not reach the user's real jobs.
            "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
            "TRITON_CACHE_DIR": str(folder.parent / "inductor" / "triton"),
            "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
            "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
        }

    def _settings(self) -> dict[str, object]:
        """As c/process.c reads them."""
        name, hardware = peaks.find_hardware(self.name)
        threads, shared_kib = _MULTIPROCESSORS[hardware.capability]
        flops_per_ns = {
            dtype.upper(): (peaks.peak_flops(name, dtype) or 0) * _MATMUL_SHARE / 1e9
            for dtype in peaks.DTYPES
        }
        return flops_per_ns | {
            "NAME": name,
            "DEVICES": self.devices,
            "MAJOR": hardware.capability[0],
            "MINOR": hardware.capability[1],
            "MULTIPROCESSORS": hardware.multiprocessors,
            "THREADS": threads,
            "SHARED_KIB": shared_kib,
            "MEMORY_BYTES": self.memory_bytes or hardware.memory_bytes,
            "CONTEXT_BYTES": self.context_bytes,
            "MEMORY_BYTES_PER_NS": (peaks.peak_bytes_per_s(name) or 0) / 1e9,
            "LINK_BYTES_PER_NS": hardware.link_gb_per_s,
            "OVERDRAWS": int(self.overdraws),
            "PACE": int(self.paced),
            "CUPTI_NS": -1 if self.cupti_us is None else self.cupti_us * 1000,
        }


def _before(variable: str, entry: str) -> str:
    return ":".join(filter(None, (entry, os.environ.get(variable))))


def built_folder() -> Path:
    """The folder in the user's cache that holds the library."""
    if sys.platform != "linux":
        raise StepscopeError(f"the virtual GPU needs Linux, and this is {sys.platform}")
    headers = _find_headers(_cuda_of_torch())
    digest = hashlib.sha256()
    for path in [*sorted(_SOURCES.rglob("*.[ch]")), *headers]:
        digest.update(path.read_bytes())
    folder = platformdirs.user_cache_path("stepscope") / "virtual_gpu" / digest.hexdigest()[:16]
    if not (folder / LIBRARY).exists():
        try:
            _compile(folder, [header.parent for header in headers])
        except OSError as error:
            problem = f"the virtual GPU cannot be built in {folder} ({error.strerror})"
            raise StepscopeError(f"{problem}: set XDG_CACHE_HOME to another folder") from error
    return folder


def _cuda_of_torch() -> str:
    """Its major version. Importing torch would take seconds."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise StepscopeError("the virtual GPU needs torch's CUDA build: pip install torch")
    version = run_path(str(Path(torch.origin).with_name("version.py")))
    major = (version["cuda"] or "").partition(".")[0]
    if major not in ("12", "13"):
        raise StepscopeError(
            f"the virtual GPU needs a build of torch for CUDA 12 or 13, and this one is "
            f"{version['__version__']}: install the default build from PyPI, which needs no GPU"
        )
    return major


def _find_headers(cuda: str) -> list[Path]:
    """Those of NVIDIA's wheels that torch came with, or else those of the toolkit."""
    wheels = find_spec("nvidia")
    roots = [Path(root) for root in wheels.submodule_search_locations or ()] if wheels else []
    packages = ["cuda_runtime", "cuda_cupti"] if cuda == "12" else [f"cu{cuda}"]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    homes = [root / package for root in roots for package in (*packages, "cudnn")]
    homes += [Path(sys.prefix), toolkit, toolkit / "extras" / "CUPTI", Path("/usr")]
    found = []
    for name in _HEADERS:
        header = next(filter(Path.exists, (home / "include" / name for home in homes)), None)
        if header is None:
            raise StepscopeError(
                f"the virtual GPU needs CUDA's header {name}: install torch with pip, which "
                "brings it, or set CUDA_HOME"
            )
        found.append(header)
    return found


def _compile(folder: Path, includes: list[Path]) -> None:
    compiler = os.environ.get("CC") or "cc"
    if not shutil.which(compiler):
        raise StepscopeError(
            f"the virtual GPU is compiled on first use, and there is no {compiler}: install gcc, "
            "or set CC"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other processes may build it too
        command = [compiler, *_FLAGS, f"-I{_SOURCES}", *(f"-isystem{each}" for each in includes)]
        command += [*map(str, _SOURCES.glob("*.c")), "-o", f"{scratch}/{LIBRARY}", *_LINKING]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise StepscopeError(f"{compiler} could not build the virtual GPU:\n{done.stderr}")
        for name in _OTHER_NAMES:
            Path(scratch, name).symlink_to(LIBRARY)
        for name in (*_OTHER_NAMES, LIBRARY):
            Path(scratch, name).replace(folder / name)
