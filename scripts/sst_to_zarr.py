"""Write the demo's input: equatorial sea surface temperatures, a year to a chunk.

The data is the Met Office's OSTIA analysis, from the iris-sample-data package (UK Open Government Licence).
"""

import sys
from pathlib import Path

import iris_sample_data
import xarray as xr


def main(path: str) -> None:
    with xr.open_dataset(Path(iris_sample_data.path, "ostia_monthly.nc"), decode_timedelta=False) as dataset:
        field = dataset[["surface_temperature"]].reset_coords(drop=True).drop_encoding()
        field.chunk(time=12).to_zarr(path, mode="w", consolidated=False)


if __name__ == "__main__":
    main(sys.argv[1])
