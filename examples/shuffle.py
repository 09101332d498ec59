"""Reads Parquet files, transforms and shuffles their rows, and aggregates them. No table passes through this program.

python examples/shuffle.py --files 24 --rows 1000000 trips
"""

import argparse
import time
from pathlib import Path

import billet
import numpy
import pandas
import pyarrow
import pyarrow.compute
import pyarrow.parquet

RIDERS = 100_000


def write(path: Path, seed: int, rows: int) -> Path:
    random = numpy.random.default_rng(seed)
    columns = {"rider": random.integers(RIDERS, size=rows), "miles": random.exponential(3, rows)}
    pyarrow.parquet.write_table(pyarrow.table({**columns, "fare": random.uniform(3, 60, rows)}), path)
    return path


def read(path: Path) -> pyarrow.Table:
    trips = pyarrow.parquet.read_table(path, filters=[("miles", ">", 0.1)], use_threads=False)
    return trips.append_column("rate", pyarrow.compute.divide(trips["fare"], trips["miles"]))


def select(trips: pyarrow.Table, partition: int, partitions: int) -> pyarrow.Table:
    return trips.filter(trips["rider"].to_numpy() % partitions == partition)


def summarize(trips: pandas.DataFrame) -> pandas.DataFrame:
    """A median needs all of a rider's trips in one place, which is why they are shuffled."""
    return trips.groupby("rider").agg(trips=("fare", "size"), miles=("miles", "sum"), rate=("rate", "median"))


def aggregate(*pieces: pyarrow.Table) -> pandas.DataFrame:
    return summarize(pyarrow.concat_tables(pieces).to_pandas())


def shuffle(cluster: billet.Executor, paths: list[Path], partitions: int) -> pandas.DataFrame:
    pieces = []
    for path in paths:
        table = cluster.submit(read, path)
        pieces.append([cluster.submit(select, table, partition, partitions) for partition in range(partitions)])
    summaries = [cluster.submit(aggregate, *column) for column in zip(*pieces, strict=True)]
    return pandas.concat(summary.result() for summary in summaries).sort_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the files; every node must see it")
    parser.add_argument("--files", type=int, default=12)
    parser.add_argument("--rows", type=int, default=500_000, help="in each file")
    parser.add_argument("--partitions", type=int, default=6)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    paths = [write(args.folder.resolve() / f"{number}.parquet", number, args.rows) for number in range(args.files)]

    with billet.connect() as cluster:
        started = time.perf_counter()
        result = shuffle(cluster, paths, args.partitions)
        print(f"{len(result)} riders in {time.perf_counter() - started:.1f} s")

    trips = pandas.concat(map(pandas.read_parquet, paths)).query("miles > 0.1").eval("rate = fare / miles")
    pandas.testing.assert_frame_equal(result, summarize(trips))
    print("equal to pandas on one machine")


if __name__ == "__main__":
    main()
