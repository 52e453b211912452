"""Computes the tungsten spectra that come with diffho. It needs SpekPy, and takes some minutes."""

import itertools
import math

import numpy as np

from diffho.measurement import tube_tables as tables


def main() -> None:
    rows = {}
    for degrees, max_kvp in itertools.product(tables.STORED_ANGLES, tables.STORED_MAX_KVPS):
        voltages, edges = tables.build_grids(tables.LOWEST_KVP, max_kvp)
        for kvp in voltages:
            tube = ("W", math.radians(degrees), kvp, edges[1] - edges[0])
            rows[tables.format_key(*tube)] = tables.compute_log_ratio(*tube)
    np.savez_compressed(
        tables.STORED_PATH,
        keys=list(rows),
        ends=np.cumsum([len(row) for row in rows.values()]),
        values=np.rint(np.concatenate([*rows.values()]) * 10**tables.DECIMALS).astype(np.int32),
    )


if __name__ == "__main__":
    main()
