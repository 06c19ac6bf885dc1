from pathlib import Path

import pytest
import xarray as xr

import pipeline


@pytest.fixture(scope="session")
def ostia():
    import iris_sample_data

    with xr.open_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc") as dataset:
        field = dataset.surface_temperature.reset_coords(drop=True).astype(float).load()
    return field.assign_coords(latitude=field.latitude.astype(float))


@pytest.fixture(scope="session")
def ostia_model(ostia):
    return pipeline.fit(ostia, n_components=6, weights="coslat")


@pytest.fixture(scope="session")
def ostia_xeofs(ostia):
    from xeofs.single import EOF

    return EOF(n_modes=6, use_coslat=True, solver="full").fit(ostia, "time")


@pytest.fixture(scope="session")
def ostia_eofs(ostia):
    import numpy as np
    from eofs.standard import Eof

    return Eof(ostia.values, weights=np.sqrt(np.cos(np.deg2rad(ostia.latitude.values)))[:, None])
