"""A rank whose experts get more tokens is told from one whose batches are larger."""

import pytest
from support.written import Written

import stepscope

EXCHANGE = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


@pytest.mark.parametrize(("dense_ms", "is_routing"), [(10, True), (20, False)])
def test_more_work_between_the_all_to_alls_alone_is_routing(tmp_path, dense_ms, is_routing):
    layer = dense_ms + 22
    for rank in range(4):
        trace = Written(rank, 4, process=rank + 10).steps(*range(0, 8 * layer + 1, 2 * layer))
        size = 2 * 10**6 if rank == 2 else 10**6
        about = {"Collective name": "all_to_all", "In msg nelems": size, "dtype": "Float"}
        for at in range(0, 8 * layer, layer):
            halves = [(at, dense_ms), (at + dense_ms + 1, 20)]
            for start, longest in halves:
                ms = longest if rank == 2 else 10
                trace.kernel(start, start, ms)
                trace.kernel(start + 1, start + ms, longest - ms + 1, EXCHANGE, args=about)
                trace.call("cudaDeviceSynchronize", start + 2, longest - 1)
        trace.save(tmp_path / f"rank{rank}.json")
    first = stepscope.load(tmp_path).report()["findings"][0]
    assert (first["ranks"], first["fix_id"] == "even_routing") == ([2], is_routing)
