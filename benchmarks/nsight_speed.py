"""`stepscope report` beside `nsys stats`, on synthetic exports of a million events.

nsys makes its kernel, API and NVTX projection summaries. Exits with 1 if stepscope is slower or
takes 1 GB.
"""

import shutil
import sys
from functools import partial

from side_by_side import compare, measure, parse_options
from support import nsight_files

REPORTS = "cuda_gpu_kern_sum,cuda_api_sum,nvtx_gpu_proj_sum"
LAYERS, KERNELS_A_LAYER = 40, 50
LAYER_US = KERNELS_A_LAYER * 10
STEP_US = 2 * LAYERS * LAYER_US + 1000
# nsys stats asks for these columns too.
RANGE = {"endGlobalTid": None, "rangeId": None, "jsonText": None}
KERNEL = {"contextId": 1, "graphNodeId": None}


def make(folder, events, operators):
    export = nsight_files.Export()
    step = count = 0
    while count < events:
        export.range(f"step_{step}", step * STEP_US, STEP_US - 500, **RANGE)
        for layer in range(2 * LAYERS):
            add_layer(export, step * STEP_US + layer * LAYER_US + 1, layer, operators)
        step += 1
        count = sum(map(len, export.tables.values()))
    return export.write(folder / "report.sqlite"), count, STEP_US / 1000


def add_layer(export, begins, layer, operators):
    thread = 1 if layer < LAYERS else 2  # the backward pass has its own
    export.range(f"layer {layer % LAYERS}", begins, LAYER_US - 1, tid=thread, **RANGE)
    for index in range(KERNELS_A_LAYER):
        start = begins + index * 10
        name = f"void at::native::elementwise_kernel<128, {index}, Functor<float>>(int, T3)"
        export.kernel(name, start + 2, start + 5, 8, tid=thread, **KERNEL)
        if operators:
            number = start - (LAYERS * LAYER_US if thread == 2 else 0)
            text = (
                f"{'aten::mul' if thread == 1 else 'MulBackward0'}, seq = {number}, "
                f"op_id = {start}, sizes = [[8, 2048, {index}], []], input_op_ids = [(3,0), (0,-1)]"
            )
            export.range(text, start + 1, 6, tid=thread, **RANGE)


def run_nsys(path):
    result = measure(["nsys", "stats", "--format", "csv", "--report", REPORTS, path])
    if not all(word in result[2] for word in ("elementwise_kernel", "cudaLaunchKernel", "layer 1")):
        sys.exit(f"nsys stats left out a summary:\n{result[2][-2000:]}")
    return result


def main():
    options = parse_options(__doc__)
    if not shutil.which("nsys"):
        sys.exit("needs nsys on PATH")
    met = [
        compare(label, partial(make, operators=operators), "nsys stats", run_nsys, options)
        for label, operators in (("Ranges by layer", False), ("Ranges by operator", True))
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
