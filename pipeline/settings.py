"""Every setting, declared once. YAML keys, Python keywords and flags all come from here."""

import codecs
import contextlib
import datetime
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from pipeline.errors import SettingsError, suggestion


def _as_names(value: Any) -> Any:
    if isinstance(value, str | int):
        return (str(value),)
    if isinstance(value, list | tuple):
        names = tuple(map(str, value))
        if not names or len(set(names)) < len(names):
            raise ValueError("give one or more names, each once")
        return names
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _as_plain(value: Any) -> Any:
    """Labels as JSON holds them, so that a saved selection can be replayed."""
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, slice):
        step = {} if value.step is None else {"step": value.step}
        return _as_plain({"start": value.start, "stop": value.stop, **step})
    if isinstance(value, Mapping):
        return {str(key): _as_plain(each) for key, each in value.items()}
    if isinstance(value, datetime.date) or hasattr(value, "calendar"):
        return value.isoformat()
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":
        return value.astype(str).tolist()
    if hasattr(value, "tolist"):
        return _as_plain(value.tolist())
    if isinstance(value, list | tuple | set | range):
        return [_as_plain(each) for each in value]
    return _as_text(value)


REGIONS = "regions"  # the key of `exclude` that names a file of stretches of the genome


def _whole_path(value: Any) -> Any:
    """So that a saved setting names the same file from any working directory."""
    if not isinstance(value, str):
        return value
    if not value or "://" in value or "\0" in value:
        raise ValueError("give the path of a local file")
    return str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111 - Path's own raises for an unknown user


def _as_exclusions(value: Any) -> Any:
    rules = _as_plain(value)
    for rule in rules.values() if isinstance(rules, dict) else ():
        if isinstance(rule, dict) and "file" in rule:
            rule["file"] = _whole_path(rule["file"])
    return rules | {REGIONS: _whole_path(rules[REGIONS])} if isinstance(rules, dict) and REGIONS in rules else rules


def _as_table(value: Any) -> Any:
    if value is None or isinstance(value, str | os.PathLike) or (hasattr(value, "iloc") and value.ndim == 2):
        return _whole_path(_as_text(value))
    raise ValueError("give the path of a table, or a pandas DataFrame")


def _as_mask(value: Any) -> Any:
    if isinstance(text := _as_text(value), str):
        is_file = "://" not in text and PurePath(text).suffix and os.path.lexists(_whole_path(text))
        return _whole_path(text) if is_file else text
    if value is None or hasattr(value, "dims"):
        return value
    raise ValueError("give a variable's name, a file or an xarray.DataArray")


MONTH_LETTERS = "JFMAMJJASOND"


def _as_periods(value: Any) -> Any:
    if value is None:
        return None
    text = str(value).strip()
    if text.lower() in ("day", "month", "year"):
        return text.lower()
    if 2 <= len(text) <= 12 and text.upper() in 2 * MONTH_LETTERS:
        return text.upper()
    raise ValueError(f"give day, month, year, or the initials of consecutive months such as DJF, not {text!r}")


def _as_norm(value: Any) -> Any:
    text = str(value).strip().lower()
    if value is None or text in ("total", "l2"):
        return value and text
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"give total, l2, or the total that each sample is scaled to, not {text!r}")


_HIGHEST_DEGREE = 10
TREND_SOURCES = ("fit", "own", "none")  # whose trend or climatology transform removes


def _as_trend(value: Any) -> Any:
    """Degrees 0 and 1 are saved as a switch, which every reader of a result knows."""
    if value in TREND_SOURCES:
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        if str(value).isdecimal() and int(value) <= _HIGHEST_DEGREE:
            return int(value)
    raise ValueError(f"give true, false or a degree up to {_HIGHEST_DEGREE}; in transform fit, own or none")


def _as_period(value: Any) -> Any:
    value = _as_plain(value)
    if isinstance(value, dict) and set(value) == {"start", "stop"}:
        value = [value["start"], value["stop"]]
    if value is not None and not (isinstance(value, list) and len(value) == 2):
        raise ValueError("give the first and last date, as in [1981, 2010]")
    return value and tuple(map(str, value))


def _as_delimiter(value: Any) -> Any:
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value) if isinstance(value, str) else value
    is_mark = isinstance(value, str) and len(value) == 1 and value.isascii() and not value.isalnum()
    if value not in (None, "whitespace") and (not is_mark or value in '"\r\n\0'):
        raise ValueError("give one character in quotes, such as ';', or tab, space or whitespace")
    return value


def _as_encoding(value: Any) -> Any:
    if value is None:
        return None
    try:
        "a".encode(str(value))  # refuses codecs that are not for text, such as zip
    except (LookupError, ValueError):
        raise ValueError("give a name that Python knows, such as utf-16, cp1252 or latin-1") from None
    return codecs.lookup(str(value)).name


Names = Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)]
PathText = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_as_text)]
SolverName = Literal["covariance", "gram", "krylov", "tsqr"]  # each is a module of linalg/solvers
Missing = Literal["error", "mean", "drop", "iterate", "project"]


Count = Annotated[int | None, BeforeValidator(_no_switch)]
Share = Annotated[float | None, BeforeValidator(_no_switch)]
_PRUNE_FORM = "Write it as {window: 200kb, r2: 0.2}."
_LENGTH = re.compile(r"(\d+(?:\.\d+)?)(bp|kb|mb)")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Pruning(_Strict):
    window: int | str
    r2: Annotated[float, BeforeValidator(_no_switch)] = Field(gt=0, lt=1)

    @field_validator("window", mode="before")
    @classmethod
    def _count_or_length(cls, value: Any) -> int | str:
        text = "".join(str(value).lower().split())
        if text.isdecimal() and int(text) > 1:
            return int(text)
        if (length := _LENGTH.fullmatch(text)) and float(length[1]) > 0:
            return text
        raise ValueError("give a length such as 200kb, or a count of 2 or more variants")

    @property
    def bases(self) -> float | None:
        """None if the window is a count."""
        length = _LENGTH.fullmatch(str(self.window))
        return length and round(float(length[1]) * {"bp": 1, "kb": 1e3, "mb": 1e6}[length[2]], 6)


class Mathematics(_Strict):
    """The settings that decide the result. They are saved with it."""

    variables: Names = Field(
        None, description="Variables to analyse. Default: the numeric ones along the sample dimensions."
    )
    sample_dims: Names = Field(
        None, description="Dimensions that count as samples. Default: time if present, else the first."
    )
    select: Annotated[dict[str, Any] | None, BeforeValidator(_as_plain)] = Field(
        None, description="Subset by label, as in '{level: 500, lat: {start: -20, stop: 20}}'."
    )
    exclude: Annotated[dict[str, Any] | None, BeforeValidator(_as_exclusions)] = Field(
        None, description="Remove by label, as in '{regions: long-range-ld.txt, sample: {file: related.txt}}'."
    )
    mask: Annotated[Any, BeforeValidator(_as_mask)] = Field(
        None, description="A variable's name or a file. Keeps the features where it is true or above 0."
    )
    labels: Annotated[Any, BeforeValidator(_as_table)] = Field(
        None, description="A table whose columns become labels of the samples, joined on their IDs."
    )
    header: int | None = Field(None, ge=0, description="Rows of headings in a text table, 0 for none.")
    delimiter: Annotated[str | None, BeforeValidator(_as_delimiter)] = Field(
        None, description="Between the cells of a text table: a character, tab, space or whitespace."
    )
    decimal: Literal[".", ",", None] = Field(None, description="Decimal mark of a text table.")
    encoding: Annotated[str | None, BeforeValidator(_as_encoding)] = Field(
        None, description="Of a text table, such as cp1252 or utf-16. Default: UTF-8."
    )
    transpose: bool = Field(False, description="The table's rows are the features, and its columns the samples.")
    engine: str | None = Field(None, description="Open the files with this xarray back end, such as cfgrib.")
    n_components: int | float | None = Field(
        None, description="A count, or a fraction of the variance. Default: 10, or the rank if lower."
    )
    resample: Annotated[str | None, BeforeValidator(_as_periods)] = Field(
        None, description="Average over each day, month or year, or over a season such as DJF."
    )
    normalize: Annotated[Literal["total", "l2"] | float | None, BeforeValidator(_as_norm)] = Field(
        None, description="Scale each sample to the median total, to a given total, or to unit length."
    )
    log1p: bool = Field(False, description="Take log(1 + x) of each value first.")
    max_missing: Share = Field(None, ge=0, le=1, description="Remove features with a larger share of gaps.")
    min_maf: Share = Field(None, ge=0, le=0.5, description="Remove variants with a smaller minor allele frequency.")
    prune: Pruning | None = Field(None, description="Thin out correlated variants, as in '{window: 200kb, r2: 0.2}'.")
    top_features: Count = Field(None, ge=1, description="Keep this many features: the most variable ones.")
    center: bool = Field(True, description="Subtract each feature's mean.")
    scale: Literal["none", "std", "binomial", "variable"] = Field(
        "none",
        description="Divide each feature by its spread or by sqrt(2p(1-p)), or each variable by one number.",
    )
    clip: Annotated[float | None, BeforeValidator(_no_switch)] = Field(
        None, gt=0, allow_inf_nan=False, description="Limit each scaled value to plus or minus this number."
    )
    weights: Any = Field(None, description="'coslat', 'area' or a variable's name. Multiplies the scaled data.")
    missing: Missing = Field("error", description="What to do about scattered gaps. project is for transform alone.")
    anomalies: str | None = Field(
        None, description="Remove the mean of each 'month', 'dayofyear' or value of a coordinate."
    )
    base_period: Annotated[tuple[str, str] | None, BeforeValidator(_as_period)] = Field(
        None, description="First and last date of the climatology, as in '[1981, 2010]'."
    )
    detrend: Annotated[bool | int | Literal["fit", "own", "none"], BeforeValidator(_as_trend)] = Field(
        False, description="Remove each feature's trend: linear, or of this degree. In transform fit, own or none."
    )
    regress_out: Names = Field(None, description="Labels of the samples whose effect is removed from each feature.")
    within: Names = Field(None, description="Find anomalies, trend and regress_out for each of these, such as member.")
    solver: Literal["auto", SolverName] = Field("auto", description="The method; auto takes the cheapest that fits.")
    tolerance: float = Field(1e-6, gt=0, lt=1, description="Relative error allowed in each eigenvalue.")
    scores: bool = Field(True, description="Compute the scores of the samples.")
    updatable: bool = Field(False, description="Keep the moments, so that update can add samples.")
    seed: int = Field(0, ge=0, description="Seed of the random start of krylov.")

    @field_validator("n_components", mode="before")
    @classmethod
    def _count_or_fraction(cls, value: Any) -> int | float | None:
        if value is None:
            return None
        text = str(value).strip()
        try:
            number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            number = 0
        if 0 < number < 1:
            return number
        # 1.0 could mean one mode or all of the variance.
        if text.isdigit() if number == 1 else number > 1 and number.is_integer() and "%" not in text:
            return int(number)
        raise ValueError(f"give a count (1 or more) or a fraction between 0 and 1, not {text!r}")

    @field_validator("scale", mode="before")
    @classmethod
    def _no_scale(cls, value: Any) -> Any:
        return "none" if value is None else value

    @field_validator("weights")
    @classmethod
    def _name_or_array(cls, value: Any) -> Any:
        if value is None or isinstance(value, str) or hasattr(value, "dims"):
            return value
        raise ValueError("give 'coslat', 'area', a variable's name or an xarray.DataArray")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.base_period and not self.anomalies:
            raise ValueError("base_period needs anomalies, such as anomalies: month")
        if self.within and not (self.anomalies or self.detrend or self.regress_out):
            raise ValueError("within needs anomalies, detrend or regress_out. To remove means alone, use anomalies")
        if self.log1p and self.scale == "binomial":
            raise ValueError("log1p cannot be combined with scale: binomial, which needs the genotypes themselves")
        if self.missing == "iterate" and isinstance(self.n_components, float):
            raise ValueError("missing: iterate fills gaps from a fixed number of modes. Give n_components as a count")
        if self.clip and self.missing == "iterate":
            raise ValueError("clip cannot be combined with missing: iterate, whose fill needs linear steps. Use mean")
        if self.log1p and (self.prune or self.min_maf is not None):
            raise ValueError("log1p cannot be combined with min_maf or prune, which need the genotypes themselves")
        if self.normalize and (self.scale == "binomial" or self.prune or self.min_maf is not None):
            raise ValueError("normalize cannot go with scale: binomial, min_maf or prune, which need genotypes")
        learnt = ("anomalies", "detrend", "regress_out", "clip", "top_features")
        causes = [name for name in learnt if getattr(self, name)] + self.filters
        causes += ["normalize: total"] * (self.normalize == "total")
        if self.updatable and (causes or self.missing in ("mean", "iterate")):
            cause = causes[0] if causes else f"missing: {self.missing}"
            raise ValueError(
                f"updatable cannot be combined with {cause}, because new samples would change how "
                "the old ones are prepared. Drop one of the two"
            )
        return self

    @property
    def filters(self) -> list[str]:
        return [name for name in ("max_missing", "min_maf", "prune") if getattr(self, name) is not None]

    def saved(self) -> dict[str, Any]:
        """These settings as JSON holds them. Weights and a mask given as arrays are in the result itself."""
        values = {name: _as_plain(getattr(self, name)) for name in Mathematics.model_fields}
        values |= {"labels": "<data frame>"} if hasattr(self.labels, "iloc") else {}
        return values | {name: "<array>" for name in ("weights", "mask") if hasattr(getattr(self, name), "dims")}


class Resources(_Strict):
    """Where and with what the work runs. These never change a result beyond its tolerance."""

    memory_limit: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None, description="Peak memory of one process, such as 2GB. Default: from the machine or workers."
    )
    scheduler: PathText = Field(None, description="Address or scheduler file of a Dask cluster.")
    workers: int | None = Field(None, ge=1, description="Start this many local worker processes.")
    device: Literal["cpu", "cuda"] = Field("cpu", description="Where a fit's passes run; cuda is an NVIDIA GPU.")
    scratch: PathText = Field(None, description="Folder for temporary data. Default: beside the output.")
    overwrite: bool = Field(False, description="Replace an earlier result at the output.")
    storage_options: dict[str, Any] = Field(
        default_factory=dict, repr=False, description="Options of the object store. Never saved or printed."
    )

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.scheduler and self.workers:
            raise ValueError("give scheduler (a running cluster) or workers (a new local one), not both")
        return self


class Settings(Resources, Mathematics):
    input: Any = Field(None, repr=False, description="Path, glob or URL of the data.")
    output: PathText = Field(None, repr=False, description="Path or URL of the result.")
    correct_shrinkage: bool = Field(
        False, description="Undo the pull towards 0 of new samples, where features outnumber the fitted samples."
    )
    rename: dict[str, str] | None = Field(None, description="The fit's names for new data, as in '{latitude: lat}'.")
    modes: Count = Field(None, ge=1, description="Score this many leading modes. Default: all.")
    whiten: bool = Field(False, description="Divide the scores by their standard deviations in the fit.")
    vector: Literal["float16", "float32", "float64", None] = Field(
        None, description="Write each sample's scores as one vector of this type, in a .parquet or .npy file."
    )


NARROWING = ("select", "exclude", "labels")  # which samples and features, and what they are called
RESOURCES = tuple(name for name in Resources.model_fields if name != "device")  # only a fit can use a GPU
READING = ("header", "delimiter", "decimal", "encoding", "transpose", "engine")  # how the files are written
SCORING = ("correct_shrinkage", "rename", "modes", "whiten", "vector")  # for transform alone
TRANSFORM = ("variables", *NARROWING, *READING, "missing", "anomalies", "base_period", "detrend", *SCORING, *RESOURCES)
UPDATE = ("variables", *NARROWING, *READING, "scores", "device", *RESOURCES)
CONVERT = ("variables", "sample_dims", *NARROWING, *READING, "mask", "resample", *RESOURCES)
REGRESS = (*CONVERT, "anomalies", "base_period", "detrend", "within")

EIGENVEC, EIGENVAL = ".eigenvec", ".eigenval"
ZARR, TABLES = (".zarr",), (".csv", ".tsv", ".parquet", EIGENVEC)
# A Zarr folder of such a name would mislead, and with overwrite it would replace a table that was meant as an input.
_FILE_SUFFIXES = (
    *TABLES,
    EIGENVAL,
    *(".nc", ".nc3", ".nc4", ".cdf", ".netcdf", ".h5", ".hdf5", ".h5ad", ".npy", ".npz", ".pkl"),
    *(".txt", ".tab", ".pq", ".xlsx", ".json", ".html", ".zip", ".gz", ".zst"),
)


def parse(
    values: Mapping[str, Any], allowed: tuple[str, ...] | None = None, writes: tuple[str, ...] | None = ZARR
) -> Settings:
    """Validate a request. `allowed` narrows the settings, and `writes` names the formats that its output can have."""
    known = (*allowed, "input", "output") if allowed else tuple(Settings.model_fields)
    for name in values:
        if name in Settings.model_fields and name not in known:
            raise SettingsError(f"The setting {name!r} does not apply here. Choose from: {', '.join(known)}.")
        if name not in known:
            raise SettingsError(f"Unknown setting {name!r}. {suggestion(name, known)}")
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise SettingsError(_explain(error, values)) from None
    except RecursionError:
        raise SettingsError("A setting holds lists or mappings that are nested too deeply.") from None
    if "rename" not in (allowed or ()) and settings.detrend in TREND_SOURCES:
        raise SettingsError(f"detrend: {settings.detrend} is for transform. Here, give true, false or a degree.")
    suffix = PurePath(settings.output or "").suffix.lower()
    if writes and suffix in _FILE_SUFFIXES and suffix not in writes:
        raise SettingsError(f"The output cannot be a {suffix} file here. Give one that ends in {', '.join(writes)}.")
    return settings


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return f"Invalid settings: {message}."
    name = str(fault["loc"][0])
    if fault["type"] == "literal_error":
        choices = getattr(Settings.model_fields[name].annotation, "__args__", ())
        hint = "Give '.' or ','." if name == "decimal" else suggestion(values[name], choices)
        return f"Invalid {name} {values[name]!r}. {hint}"
    shown = f" {values[name]!r}" if name in ("tolerance", "memory_limit", "workers", "seed") else ""
    if name == "prune":
        return f"Invalid prune {' '.join(map(str, fault['loc'][1:]))}".strip() + f": {message.lower()}. {_PRUNE_FORM}"
    return f"Invalid {name}{shown}: {message[0].lower()}{message[1:]}."
