"""Refuses what main memory cannot hold, since the system would kill the process instead."""

import psutil

FRAME_REMEDY = "use curves(), a run's tensors, or the Parquet files of a study saved with out="


def check_fits(needed: int, what: str, remedy: str) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"{what} would take about {gibibytes(needed)} of main memory, and "
            f"{gibibytes(free)} is free: {remedy}"
        )


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB"
