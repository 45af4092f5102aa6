"""What `stepscope watch` costs on long logs or many ranks: its first look, and later ones."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from long_logs import logs

from stepscope.analysis.documents.watch import watch_document
from stepscope.store.following import RunFollower


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()
    with ProcessPoolExecutor(1) as pool:  # so that writing them is not in this one's peak memory
        folder = pool.submit(logs, options.ranks, options.steps, 50).result()
    follower = RunFollower(folder)
    for look in ("first look", "each later one"):
        began = time.perf_counter()
        run_state = follower.look()
        state = watch_document(str(folder), follower.logs, run_state, time.time_ns())
        assert (state.step, len(state.ranks)) == (options.steps - 1, options.ranks)
        print(f"{look}: {time.perf_counter() - began:.1f} s", flush=True)
    print(f"memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
