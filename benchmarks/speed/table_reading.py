"""Time and memory to read a table of a million rows by 30 columns.

python benchmarks/speed/table_reading.py [ROWS]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from hushgrad.tables.reading import read_table
from hushgrad.tasks.table_format import TableFormat

FILES = {
    "table.csv": ({}, TableFormat()),
    "quoted.csv": ({"quote_style": "always"}, TableFormat()),
    "commas.csv": ({"separator": ";", "decimal_comma": True}, TableFormat(separator=";", decimal_comma=True)),
    "table.parquet": (None, TableFormat()),
}


def write(folder, rows):
    """An id, a date, 10 real numbers, 8 whole numbers and 10 categories."""
    random = np.random.default_rng(0)
    words = pl.Series([f"Kind {n}" for n in range(20)])
    frame = pl.DataFrame(
        {
            "id": "P" + pl.Series(random.integers(rows // 3, size=rows)).cast(pl.String),
            "day": pl.Series(random.integers(18000, 20000, rows)).cast(pl.Date),
            **{f"real{n}": random.normal(size=rows).round(4) for n in range(10)},
            **{f"whole{n}": random.integers(100, size=rows) for n in range(8)},
            **{f"kind{n}": words.gather(random.integers(20, size=rows)) for n in range(10)},
        }
    )
    for name, (options, _) in FILES.items():
        frame.write_parquet(folder / name) if options is None else frame.write_csv(folder / name, **options)


def measure(path):
    start, cpu = time.perf_counter(), time.process_time()
    table = read_table(path, FILES[path.name][1])
    table.read_with_ids(table.columns[1:], "id")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{path.name}: {time.perf_counter() - start:.1f} s, {time.process_time() - cpu:.1f} s of CPU, {peak:.0f} MB")


if __name__ == "__main__":
    # Each step has a process of its own, so that its peak memory is its own.
    match sys.argv[1:]:
        case ["write", folder, rows]:
            write(Path(folder), int(rows))
        case ["measure", path]:
            measure(Path(path))
        case arguments:
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([sys.executable, __file__, "write", folder, *(arguments or ["1000000"])], check=True)
                for name in FILES:
                    subprocess.run([sys.executable, __file__, "measure", f"{folder}/{name}"], check=True)
