"""The table of accelerators, by the whole name that torch, JAX or a profile gives.

A row has the device's dense peak rates and, if the virtual GPU can stand in for it, its `Hardware`.

16-bit rates are for FP32 accumulation, without sparsity, and fp32 is the matrix rate where there
is one. A part of a name never matches: an L4 is no L40S, and a MIG slice is no whole A100.

Each group names its source. "Via" means that the vendor's figures were taken from that project's
table, which cites the vendor's page: ml-engineering is stas00/ml-engineering.
"""

import re
from typing import NamedTuple

from stepscope.common.errors import UsageError

DTYPES = ("bf16", "fp16", "tf32", "fp32", "fp8")


class Hardware(NamedTuple):
    """What CUDA's driver says of a device, and how fast it reaches its neighbours."""

    capability: tuple[int, int]
    multiprocessors: int
    memory_gib: float  # as torch's out-of-memory errors give it, which drivers change by up to 1%
    link_gb_per_s: float  # one way: NVLink's, or else PCIe's
    # The shares of the peaks that large matmuls reach. Those in the table are fitted to operators'
    # times in ai-dynamo/aiconfigurator and sitar-lab/NeuSight, and the defaults are typical.
    # The T4 and the L4 are held back by their 70 W, and were measured only in fp32.
    tensor_share: float = 0.75
    fp32_share: float = 0.7

    @property
    def memory_bytes(self) -> int:
        return round(self.memory_gib * 1024) << 20


class Chip(NamedTuple):
    """Rates are in TFLOP/s. None is unsupported or unknown."""

    bf16: float | None
    fp16: float | None
    tf32: float | None
    fp32: float | None
    fp8: float | None
    memory_gb_per_s: float | None
    hardware: Hardware | None = None


# Names are split by "|". `hardware` is that of the first.
_TABLE = {
    # NVIDIA's V100, T4, A10, L4 and L40 data sheets, via Lightning. The DGXS is the NVLink part.
    "V100-SXM2-32GB": Chip(
        None, 125, None, 15.7, None, 900, Hardware((7, 0), 80, 31.73, 150, fp32_share=0.95)
    ),
    "V100-SXM2-16GB": Chip(
        None, 125, None, 15.7, None, 900, Hardware((7, 0), 80, 15.77, 150, fp32_share=0.95)
    ),
    "V100-DGXS|V100-DGXS-16GB|V100-DGXS-32GB": Chip(None, 125, None, 15.7, None, 900),
    "V100-PCIE-32GB|V100-PCIE-16GB": Chip(
        None, 112, None, 14, None, 900, Hardware((7, 0), 80, 31.73, 16, fp32_share=0.95)
    ),
    "V100S-PCIE-32GB": Chip(None, 130, None, 16.4, None, None),
    "T4": Chip(None, 65, None, 8.1, None, 320, Hardware((7, 5), 40, 14.56, 16, 0.49, 0.49)),
    "A10": Chip(125, 125, 62.5, 31.2, None, 600, Hardware((8, 6), 72, 22.06, 32)),
    "L4": Chip(121, 121, 60, 30.3, 242, 300, Hardware((8, 9), 58, 22.03, 32, 0.3, 0.3)),
    "L40": Chip(181, 181, 90.5, 90.5, 362, 864, Hardware((8, 9), 142, 44.39, 32)),
    # Published measurements, which are far below the A10's sheet.
    "A10G": Chip(70, 70, 35, 31.2, None, 600, Hardware((8, 6), 80, 22.06, 32)),
    # nvidia.com/en-us/data-center/{a100,l40s,h100,h200,grace-hopper-superchip}, via ml-engineering.
    # The A800 and H800 are the same chips with slower links; PG509 is a board for the A100.
    "A100-PCIE-40GB": Chip(
        312, 312, 156, 19.5, None, 1555, Hardware((8, 0), 108, 39.39, 32, fp32_share=0.79)
    ),
    "A100-SXM4-40GB|A100-PG509-200": Chip(
        312, 312, 156, 19.5, None, 1555, Hardware((8, 0), 108, 39.39, 300, 0.83, 0.88)
    ),
    "A100 80GB PCIe|A800 80GB PCIe": Chip(
        312, 312, 156, 19.5, None, 1940, Hardware((8, 0), 108, 79.25, 32, fp32_share=0.88)
    ),
    "A100-SXM4-80GB|A800-SXM4-80GB|A100-PG509-210|PG509-210": Chip(
        312, 312, 156, 19.5, None, 2039, Hardware((8, 0), 108, 79.25, 300, 0.83, 0.88)
    ),
    "A100-PG509|A800|A800-SXM4-40GB": Chip(312, 312, 156, 19.5, None, None),
    "L40S": Chip(362, 362, 183, 91.6, 733, 864, Hardware((8, 9), 142, 44.39, 32, 0.62)),
    "H100 80GB HBM3|H800": Chip(
        989, 989, 494.5, 67, 1979, 3350, Hardware((9, 0), 132, 79.18, 450, 0.81, 0.73)
    ),
    "H100 PCIe|H800 PCIe": Chip(756, 756, 378, 51, 1513, 2000, Hardware((9, 0), 114, 79.18, 64)),
    "H100 NVL|H800 NVL": Chip(835, 835, 418, 60, 1671, 3900, Hardware((9, 0), 132, 93.09, 64)),
    "H200": Chip(989, 989, 494.5, 67, 1979, 4800, Hardware((9, 0), 132, 139.8, 450, 0.8, 0.73)),
    "H200 NVL": Chip(836, 836, 418, 60, 1671, 4800),
    "GH200 480GB|GH200 120GB|GH200 96GB": Chip(
        989, 989, 494.5, 67, 1979, 4000, Hardware((9, 0), 132, 94.5, 150)
    ),
    "GH200 144G HBM3e": Chip(989, 989, 494.5, 67, 1979, 4800),
    # NVIDIA's DGX B200 and B300 data sheets and its NVL72 pages, via ml-engineering. One GPU each.
    "B200|B300": Chip(2250, 2250, 1125, 80, 4500, 8000, Hardware((10, 0), 148, 178.35, 900, 0.7)),
    "GB200|GB300": Chip(2500, 2500, 1250, 80, 5000, 8000, Hardware((10, 0), 152, 184, 900, 0.7)),
    # NVIDIA states only 1 PFLOP/s of sparse FP4; dense is half, and each wider type half again.
    "GB10": Chip(125, 125, None, 31, 250, 273),
    # Press reports, via torchtitan: NVIDIA publishes no sheet.
    "H20": Chip(148, 148, 74, 44, 296, 4000, Hardware((9, 0), 78, 95, 450)),
    "H20-3e": Chip(148, 148, 74, 44, 296, 4800),  # the same chip, with the H200's memory
    # NVIDIA's RTX A6000 data sheet, via torchtitan and Lightning; the others via nanochat.
    "RTX A6000": Chip(154.85, 154.85, 77.4, 38.7, None, 768, Hardware((8, 6), 84, 47.4, 32)),
    "A30": Chip(165, 165, None, None, None, None),
    "A40": Chip(149.7, 149.7, 74.8, 37.4, None, 696, Hardware((8, 6), 84, 44.34, 32)),
    "RTX 3090": Chip(71, 71, 35.6, 35.6, None, 936, Hardware((8, 6), 82, 23.56, 32)),
    "RTX 4090": Chip(165.2, 165.2, 82.6, 82.6, 330.3, 1008, Hardware((8, 9), 128, 23.52, 32)),
    "RTX 5090": Chip(209.5, 209.5, None, 104.8, None, 1792, Hardware((12, 0), 170, 31.36, 64)),
    # NVIDIA's RTX PRO Blackwell white paper, via OLMo-core; the Ada's sheet gives 1,457 of sparse
    # FP8. The server and Max-Q editions are scaled by their FP32 rates.
    "RTX 6000 Ada Generation": Chip(
        364.2, 364.2, 182.1, 91.1, 728.5, 960, Hardware((8, 9), 142, 47.38, 32)
    ),
    "RTX PRO 6000 Blackwell Workstation Edition": Chip(
        503.8, 503.8, 251.9, 126, 1007.6, 1792, Hardware((12, 0), 188, 94.97, 64)
    ),
    "RTX PRO 6000 Blackwell Server Edition": Chip(480, 480, 240, 120, 960, 1597),
    "RTX PRO 6000 Blackwell Max-Q Workstation Edition": Chip(
        438.9, 438.9, 219.5, 109.7, 877.9, 1792
    ),
    # amd.com/en/products/accelerators/instinct, via ml-engineering, and ROCm's architecture pages.
    # One die of the MI250X is one torch device. "MI250X/MI250" names two products, so has no row.
    # The MI300A is via nanochat.
    "MI210": Chip(181, 181, None, 45.3, None, 1638),  # an MI250X's die, with 104 of its 110 units
    "MI250X": Chip(191.5, 191.5, None, 47.9, None, 1640),
    "MI300A": Chip(980.6, 980.6, None, None, None, None),
    "MI300X": Chip(1307.4, 1307.4, 653.7, 163.4, 2614.9, 5300),
    "MI325X": Chip(1307.4, 1307.4, 653.7, 163.4, 2610, 6000),
    "MI350X": Chip(2300, 2300, None, 144.2, 4600, 8000),
    "MI355X": Chip(2500, 2500, None, 157.3, 5000, 8000),
    # docs.cloud.google.com/tpu/docs/tpu7x, and JAX's own table. A TPU7x chip is two devices.
    "TPU v4": Chip(275, None, None, None, None, 1230),
    "TPU v5 Lite|TPU v5e": Chip(197, None, None, None, None, 820),
    "TPU v5|TPU v5p": Chip(459, None, None, None, None, 2760),
    "TPU v6 Lite|TPU v6e": Chip(918, None, None, None, 918, 1640),
    "TPU7x|TPU v7x": Chip(1153.5, None, None, None, 2307, 3690),
}
_SHORT_FORMS = {
    **dict.fromkeys(("h100", "h100sxm", "h10080gb"), "H100 80GB HBM3"),
    **dict.fromkeys(("a100", "a100sxm", "a10080gb"), "A100-SXM4-80GB"),
    **dict.fromkeys(("v100", "v10032gb"), "V100-SXM2-32GB"),
    "a10040gb": "A100-SXM4-40GB",
    "a100pcie": "A100 80GB PCIe",
    "v10016gb": "V100-SXM2-16GB",
    "gh200": "GH200 480GB",
    "a6000": "RTX A6000",
    "rtx6000ada": "RTX 6000 Ada Generation",
    "rtxpro6000": "RTX PRO 6000 Blackwell Workstation Edition",
    **{model: f"RTX {model}" for model in ("3090", "4090", "5090")},
}
# Words of a driver's name that do not change the rates: the maker and brand, the module and its
# variant, and a virtual function that holds the whole GPU.
_PADDING = {"nvidia", "tesla", "geforce", "amd", "instinct", "oam", "sxm6", "ac", "pc", "vf"}


def _key(name: str) -> str:
    return " ".join(word for word in name.casefold().split() if word not in _PADDING)


_ROWS = {_key(name): row for names, row in _TABLE.items() for name in names.split("|")}


def _figure(device: str | None, field: str, unit: float) -> float | None:
    figure: float | None = getattr(_ROWS.get(_key(device or "")), field, None)
    return None if figure is None else figure * unit


def is_known(device: str | None) -> bool:
    return _key(device or "") in _ROWS


def peak_flops(device: str | None, dtype: str) -> float | None:
    """FLOP/s of dense matmuls in one of DTYPES. None for any other dtype or an unknown device."""
    return _figure(device, dtype, 1e12) if dtype in DTYPES else None


def peak_bytes_per_s(device: str | None) -> float | None:
    """The bandwidth of the device's own memory."""
    return _figure(device, "memory_gb_per_s", 1e9)


def find_hardware(name: str) -> tuple[str, Hardware]:
    """The driver's name and the hardware of a GPU, from that name or a short form of it."""
    known = {names.split("|")[0]: row.hardware for names, row in _TABLE.items() if row.hardware}
    wanted = _letters(_SHORT_FORMS.get(_letters(name), name))
    for own, hardware in known.items():
        if _letters(own) == wanted:
            is_old, is_geforce = hardware.capability < (8, 0), re.fullmatch(r"RTX \d+", own)
            brand = "Tesla" if is_old else "NVIDIA GeForce" if is_geforce else "NVIDIA"
            return f"{brand} {own}", hardware
    raise UsageError(f"there is no virtual {name}; choose from: {', '.join(known)}")


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _key(name))
