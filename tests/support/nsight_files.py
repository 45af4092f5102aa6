"""Writes Nsight Systems exports with the columns that matter. Times are in microseconds."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

ACTIVITY = "CUPTI_ACTIVITY_KIND_"
SESSION_START_NS = 1_700_000_000_000_000_000
_TEXT_COLUMNS = {"name", "text", "value"}


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def times(start, length):
    end = None if length is None else round((start + length) * 1000)
    return {"start": round(start * 1000), "end": end}


class Export:
    def __init__(self, schema="3.24.8"):
        self.tables, self.strings, self.correlations = defaultdict(list), {}, Counter()
        self.add("META_DATA_EXPORT", name="EXPORT_SCHEMA_VERSION", value=schema)
        self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=SESSION_START_NS)

    def add(self, table, **row):
        self.tables[table].append(row)

    def string(self, text):
        return self.strings.setdefault(text, len(self.strings) + 1)

    def variables(self, **variables):
        for name, value in variables.items():
            key = "PROCESS_0:ENVIRONMENT_VARIABLE"
            self.add("META_DATA_CAPTURE", name=key, value=f'{name}="{value}"')

    def range(self, text, start, length, pid=10, tid=1, **columns):
        row = {"eventType": 59, "text": text, "textId": None, "domainId": 0, **columns}
        self.add("NVTX_EVENTS", **times(start, length), globalTid=global_id(pid, tid), **row)

    def call(self, name, start, length=1, pid=10, tid=1):
        """Returns the call's correlation id. Each process counts for itself."""
        self.correlations[pid] += 1
        ids = {"globalTid": global_id(pid, tid), "correlationId": self.correlations[pid]}
        self.add(ACTIVITY + "RUNTIME", **times(start, length), **ids, nameId=self.string(name))
        return self.correlations[pid]

    def activity(self, table, correlation, start, length, pid=10, device=0, stream=7, **columns):
        ids = {"globalPid": global_id(pid), "deviceId": device, "streamId": stream}
        self.add(
            ACTIVITY + table, **times(start, length), **ids, correlationId=correlation, **columns
        )

    def kernel(self, name, launched, start, length, pid=10, tid=1, **columns):
        correlation = self.call("cudaLaunchKernel_v7000", launched, pid=pid, tid=tid)
        names = dict.fromkeys(["demangledName", "shortName", "mangledName"], self.string(name))
        self.activity("KERNEL", correlation, start, length, pid, **names, **columns)

    def write(self, path):
        strings = [{"id": number, "value": text} for text, number in self.strings.items()]
        with closing(sqlite3.connect(path)) as database, database:
            for table, rows in {"StringIds": strings, **self.tables}.items():
                columns = sorted(set().union(*rows)) or ["id", "value"]
                database.execute(f"CREATE TABLE {table} ({', '.join(map(_declare, columns))})")
                database.executemany(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})",
                    (tuple(map(row.get, columns)) for row in rows),
                )
        return path


def _declare(column):
    kind = "TEXT" if column in _TEXT_COLUMNS else "INTEGER"
    return f"{column} {kind}{' PRIMARY KEY' * (column == 'id')}"
