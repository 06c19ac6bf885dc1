"""What marks a gap, and how stored numbers become values: CF's fill values, valid range, scale and offset.

It gives what xarray would in fewer copies, and also applies the valid range, which xarray ignores.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, even_slices

FILLS = ("_FillValue", "missing_value")
SCALING = ("scale_factor", "add_offset")
LIMITS = ("valid_range", "valid_min", "valid_max")
ATTRIBUTES = (*FILLS, *SCALING, *LIMITS, "_Unsigned")
_RUN_CELLS = 131_072  # unpacked at a time, so that they stay in the processor's cache from step to step


def unwritten(stored: np.dtype[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The fill value of NetCDF cells that were never written, which no attribute announces.

    The format exempts bytes, since all of their 256 values may be needed.
    """
    if stored.kind not in "iuf" or stored.itemsize == 1 or {"_FillValue", "_Unsigned"} & attrs.keys():
        return {}
    return {"_FillValue": netCDF4.default_fillvals.get(f"{stored.kind}{stored.itemsize}")}


class Packing:
    def __init__(self, stored: np.dtype[Any], attrs: Mapping[str, Any]) -> None:
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")
        attrs = attrs if stored.kind in "iuf" else {}
        signs = (stored.kind, str(attrs.get("_Unsigned")).lower())
        self.other_sign = signs in (("i", "true"), ("u", "false"))
        # NaN needs no decoding, and most float stores name no other fill value.
        self.fills = {each for name in FILLS for each in _numbers(attrs.get(name)).tolist() if each == each}
        self.scaling = {name: found[0] for name in SCALING if len(found := _numbers(attrs.get(name)))}
        self.ranges = self._valid_ranges(attrs)
        if self.scaling or (self and stored.kind != "f"):
            described = {**self.scaling, **({"_Unsigned": signs[1]} if self.other_sign else {})}
            described |= {"_FillValue": 0} if self.fills or self.ranges else {}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", xr.SerializationWarning)
                example = xr.Variable("cell", np.zeros(1, self.dtype), described)
                self.dtype = xr.conventions.decode_cf_variable("", example, decode_times=False).dtype

    def _valid_ranges(self, attrs: Mapping[str, Any]) -> list[tuple[float, float]]:
        """In stored numbers. A value is a gap if it lies in none of them."""
        both, lowest, highest = (_numbers(attrs.get(name)) for name in LIMITS)
        if len(both) == 2:
            lowest, highest = both[:1], both[1:]
        low, high = next(iter(lowest.tolist()), -np.inf), next(iter(highest.tolist()), np.inf)
        if self.other_sign and self.dtype.kind == "i":
            low, high = (each + 256**self.dtype.itemsize if -np.inf < each < 0 else each for each in (low, high))
        if not low < high or (low, high) == (-np.inf, np.inf):
            return []
        if not self.scaling or self.dtype.kind == "f" or all(e.dtype.kind != "f" for e in (lowest, highest) if len(e)):
            return [(low, high)]
        # CF wants the limits of packed integers as integers. Many writers give those of the unpacked values
        # instead, as floats. Allowing both readings never turns a good value into a gap.
        scale, offset = self.scaling.get("scale_factor", 1) or 1, self.scaling.get("add_offset", 0)
        first, last = np.sort(np.round((np.array([low, high], float) - offset) / scale)).tolist()
        return [(low, high), (first, last)]

    def __bool__(self) -> bool:
        return bool(self.fills or self.scaling or self.ranges or self.other_sign)

    def unpack(self, stored: Array) -> Array:
        return self.unpack_into(stored, np.empty(stored.shape, self.dtype)) if self else stored

    def unpack_into(self, stored: Array, out: Array) -> Array:
        """`out` may be `stored` itself."""
        if not (stored.flags.c_contiguous and out.flags.c_contiguous):
            self._unpack_run(stored, out, stored is out)
        elif self or stored is not out:
            for run in even_slices(stored.size, _RUN_CELLS):
                self._unpack_run(stored.reshape(-1)[run], out.reshape(-1)[run], stored is out)
        return out

    def _unpack_run(self, stored: Array, values: Array, in_place: bool) -> None:
        numbers = stored.view(stored.dtype.str.translate(str.maketrans("iu", "ui"))) if self.other_sign else stored
        if not in_place:
            values[...] = numbers
        with np.errstate(over="ignore"):
            for fill in self.fills:
                # With _Unsigned, a fill value may be given as either kind of integer.
                compared = numbers if (fill < 0) != (numbers.dtype.kind == "u") else stored
                np.copyto(values, np.nan, where=compared == fill)
            if self.ranges:
                outside = [(numbers < low) | (numbers > high) for low, high in self.ranges]
                np.copyto(values, np.nan, where=outside[0] & outside[-1])
        if "scale_factor" in self.scaling:
            values *= self.scaling["scale_factor"]
        if "add_offset" in self.scaling:
            values += self.scaling["add_offset"]


def _numbers(attribute: Any) -> Array:
    """The numbers in an attribute. Some writers give them as text."""
    values = np.ravel(() if attribute is None else attribute)
    try:
        return values if values.dtype.kind in "iuf" else values.astype(float)
    except (ValueError, TypeError):
        return np.empty(0)
