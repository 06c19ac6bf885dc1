"""CF packing: fill values, scale and offset. It gives what xarray would, in fewer copies."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline.grid import Array

ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


class Packing:
    def __init__(self, stored: np.dtype[Any], attrs: Mapping[str, Any]) -> None:
        # NaN needs no decoding, and most float stores name no other fill value.
        given = {k: v for k, v in attrs.items() if k in ATTRIBUTES and v is not None and not np.all(v != v)}
        self.attrs = given if stored.kind in "iuf" else {}
        self.dtype = stored.newbyteorder("=")
        if self.attrs:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", xr.SerializationWarning)  # several fill values, all of them gaps
                example = xr.Variable("cell", np.zeros(1, self.dtype), dict(self.attrs))
                self.dtype = xr.conventions.decode_cf_variable("", example, decode_times=False).dtype

    def __bool__(self) -> bool:
        return bool(self.attrs)

    def unpack(self, stored: Array) -> Array:
        attrs = self.attrs
        if not attrs:
            return stored
        unsigned = stored.dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
        numbers = stored.view(stored.dtype.str.replace("i", "u")) if unsigned else stored
        values = numbers.astype(self.dtype)
        for fill in {each for name in ATTRIBUTES[:2] for each in np.ravel(attrs.get(name, ())).tolist()}:
            values[(stored if fill < 0 else numbers) == fill] = np.nan
        if "scale_factor" in attrs:
            values *= np.ravel(attrs["scale_factor"])[0]
        if "add_offset" in attrs:
            values += np.ravel(attrs["add_offset"])[0]
        return values
