"""A DataLoader's iterators, fetchers and workers."""

from operator import attrgetter

from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
sampler_of = attrgetter("_index_sampler")  # what a DataLoader shares with all its iterators

Fetcher = _MapDatasetFetcher  # its `fetch(indices)` makes a batch, in a worker or not


def worker_pids(iterator: object) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]
