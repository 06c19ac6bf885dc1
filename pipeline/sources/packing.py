"""CF packing: fill values, scale and offset. It gives what xarray would, in fewer copies."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, even_slices

_FILLS = ("_FillValue", "missing_value")
ATTRIBUTES = (*_FILLS, "scale_factor", "add_offset", "_Unsigned")
_RUN_CELLS = 131_072  # unpacked at a time, so that they stay in the processor's cache from step to step


class Packing:
    def __init__(self, stored: np.dtype[Any], attrs: Mapping[str, Any]) -> None:
        given = {k: _as_number(v) if k != "_Unsigned" else v for k, v in attrs.items() if k in ATTRIBUTES}
        # NaN needs no decoding, and most float stores name no other fill value.
        given = {k: v for k, v in given.items() if v is not None and not np.all(v != v)}
        self.attrs = given if stored.kind in "iuf" else {}
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")
        if self.attrs.keys() - (_FILLS if stored.kind == "f" else ()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", xr.SerializationWarning)  # several fill values, all of them gaps
                example = xr.Variable(
                    "cell", np.zeros(1, self.dtype), self.attrs | dict.fromkeys(self.attrs.keys() & _FILLS, 0)
                )
                self.dtype = xr.conventions.decode_cf_variable("", example, decode_times=False).dtype

    def __bool__(self) -> bool:
        return bool(self.attrs)

    def unpack(self, stored: Array) -> Array:
        return self.unpack_into(stored, np.empty(stored.shape, self.dtype)) if self.attrs else stored

    def unpack_into(self, stored: Array, out: Array) -> Array:
        """`out` may be `stored` itself."""
        if not (stored.flags.c_contiguous and out.flags.c_contiguous):
            self._unpack_run(stored, out, stored is out)
        elif self.attrs or stored is not out:
            for run in even_slices(stored.size, _RUN_CELLS):
                self._unpack_run(stored.reshape(-1)[run], out.reshape(-1)[run], stored is out)
        return out

    def _unpack_run(self, stored: Array, values: Array, in_place: bool) -> None:
        attrs, numbers = self.attrs, stored
        signs = (stored.dtype.kind, str(attrs.get("_Unsigned")).lower())
        if signs in (("i", "true"), ("u", "false")):
            numbers = stored.view(stored.dtype.str.translate(str.maketrans("iu", "ui")))
        if not in_place:
            values[...] = numbers
        for fill in {each for name in _FILLS for each in np.ravel(attrs.get(name, ())).tolist()}:
            # A fill value may be given with either sign.
            compared = numbers if (fill < 0) != (numbers.dtype.kind == "u") else stored
            with np.errstate(over="ignore"):
                np.copyto(values, np.nan, where=compared == fill)
        if "scale_factor" in attrs:
            values *= np.ravel(attrs["scale_factor"])[0]
        if "add_offset" in attrs:
            values += np.ravel(attrs["add_offset"])[0]


def _as_number(value: Any) -> Any:
    """Some writers give these attributes as text."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return None
