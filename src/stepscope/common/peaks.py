"""Dense peak rates of accelerators, by the whole name that torch, JAX or a profile gives.

The figures were compared across stas00/ml-engineering, torchtitan, nanochat, Lightning, torch and
JAX; none comes from a vendor's sheet directly. 16-bit rates are for FP32 accumulation, without
sparsity. A part of a name never matches: an L4 is no L40S, and a MIG slice is no whole A100.
"""

DTYPES = ("bf16", "fp16", "tf32", "fp32", "fp8")

# Names, split by "|": TFLOP/s in the order of DTYPES, then GB/s. None is unsupported or unknown.
_TABLE: dict[str, tuple[float | None, ...]] = {
    "Tesla V100-SXM2-16GB|Tesla V100-SXM2-32GB": (None, 125, None, 15.7, None, 900),
    "Tesla V100-PCIE-16GB|Tesla V100-PCIE-32GB": (None, 112, None, 14, None, 900),
    "Tesla T4": (None, 65, None, 8.1, None, 320),
    "A10G": (70, 70, 35, 31.2, None, 600),
    "A100-SXM4-40GB|A100-PCIE-40GB": (312, 312, 156, 19.5, None, 1555),
    "A100 80GB PCIe": (312, 312, 156, 19.5, None, 1940),
    "A100-SXM4-80GB": (312, 312, 156, 19.5, None, 2039),
    "L4": (121, 121, 60, 30.3, 242, 300),
    "L40S": (362, 362, 183, 91.6, 733, 864),
    "H100 80GB HBM3": (989, 989, 494.5, 67, 1979, 3350),
    "H100 PCIe": (756, 756, 378, 51, 1513, 2000),
    "H100 NVL": (835, 835, 418, None, 1671, 3900),
    "H200": (989, 989, 494.5, 67, 1979, 4800),
    "H200 NVL": (836, 836, 418, 60, 1671, 4800),
    "H20": (148, 148, 74, 44, 296, 4000),
    "GH200 480GB|GH200 120GB": (989, 989, 494.5, 67, 1979, 4000),
    "GH200 144G HBM3e": (989, 989, 494.5, 67, 1979, 4800),
    "B200": (2250, 2250, 1125, 80, 4500, 8000),
    "GB200": (2500, 2500, 1250, 80, 5000, 8000),
    "GeForce RTX 3090": (71, 71, 35.6, 35.6, None, 936),
    "GeForce RTX 4090": (165.2, 165.2, 82.6, 82.6, 330.3, 1008),
    # One die, which is one torch device. "MI250X/MI250" names two products, so it has no row.
    "Instinct MI250X": (191.5, 191.5, None, 24, None, 1640),
    "Instinct MI300X|Instinct MI300X OAM": (1307.4, 1307.4, 653.7, 163.4, 2614.9, 5300),
    "Instinct MI325X|Instinct MI325X OAM": (1307.4, 1307.4, 653.7, 163.4, 2610, 6000),
    "Instinct MI355X": (2500, 2500, None, 157.3, 5000, 8000),
    "TPU v4": (275, None, None, None, None, 1230),
    "TPU v5 Lite|TPU v5e": (197, None, None, None, None, 820),
    "TPU v5|TPU v5p": (459, None, None, None, None, 2760),
    "TPU v6 Lite|TPU v6e": (918, None, None, None, 918, 1640),
}


def _key(name: str) -> str:
    """Drivers differ in case and in whether the vendor leads the name."""
    words = name.casefold().split()
    return " ".join(words[1:] if words[:1] in (["nvidia"], ["amd"]) else words)


_ROWS = {_key(name): row for names, row in _TABLE.items() for name in names.split("|")}


def _figure(device: str | None, column: int, unit: float) -> float | None:
    row = _ROWS.get(_key(device)) if device else None
    figure = row[column] if row else None
    return None if figure is None else figure * unit


def peak_flops(device: str | None, dtype: str) -> float | None:
    """FLOP/s of dense matmuls in one of DTYPES. None for any other dtype or an unknown device."""
    return _figure(device, DTYPES.index(dtype), 1e12) if dtype in DTYPES else None


def peak_bytes_per_s(device: str | None) -> float | None:
    """The bandwidth of the device's own memory."""
    return _figure(device, -1, 1e9)
