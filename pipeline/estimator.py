"""`pipeline.PCA`: the same fit behind scikit-learn's interface."""

from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
import scipy.linalg
import scipy.sparse
from dask.base import is_dask_collection
from dask.delayed import delayed

from pipeline import api
from pipeline.commands.moments import moments_of
from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.core.names import MEAN
from pipeline.errors import GapError, InputError, SettingsError, require, suggestion
from pipeline.kernels.cutting import cut, tile_length
from pipeline.kernels.tile import BadValueError, Tile, Window
from pipeline.kernels.totals import ScatterSum
from pipeline.linalg.signs import Leaders
from pipeline.linalg.solvers import SOLVERS
from pipeline.linalg.solvers.solver import Shape
from pipeline.model import Model
from pipeline.prepare.centring import Centre

require("sklearn", "ml")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data  # noqa: E402

# The names of scikit-learn and dask-ml choose between speed and accuracy, which the planner does better.
_SOLVERS = dict.fromkeys(("auto", "full", "randomized", "arpack"), "auto") | {"covariance_eigh": "covariance"}
_SOLVERS |= {name: name for name in SOLVERS}
_ACCEPTED: dict[str, Any] = {"accept_sparse": ("csr", "csc"), "dtype": (np.float64, np.float32)}
_KEPT_FEATURES = 500  # up to so many, `fit` keeps the moments that `partial_fit` needs
_HAS_GAPS = "Input X contains NaN. Impute it first, or use pipeline.fit, which handles gaps."


class _Summary(NamedTuple):
    """All that PCA needs of some samples: `root.T @ root` is their scatter about the mean."""

    mean: Mean
    root: Array

    def merge(self, other: "_Summary") -> "_Summary":
        mean, row = self.mean.merge(other.mean)
        return _Summary(mean, _shortened(np.vstack([self.root, other.root, row])))


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal component analysis of a NumPy, sparse, pandas or Dask matrix. Dask in gives lazy Dask out.

    It takes the arguments and has the attributes of `dask_ml.decomposition.PCA`. docs/estimator.md has the rest.

    Parameters
    ----------
    n_components : int, float or None
        A count, a fraction of the variance to reach, or None for all.
    whiten : bool
        Scale the scores to unit variance.
    svd_solver : str
        "covariance", "tsqr", "gram" or "krylov". "auto", "full", "randomized" and "arpack" take the cheapest.
    tol : float
        The relative error allowed in each variance; 0 stands for 1e-6.
    random_state : int, RandomState or None
        Seeds krylov; None stands for 0.
    copy, iterated_power
        Without effect: the input is never changed, and iteration goes on until `tol` is met.
    memory_limit : int, str or None
        Peak memory of one process during `fit`, such as "2GB".
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = 0,
        random_state: Any = None,
        *,
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.random_state = random_state
        self.memory_limit = memory_limit

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X, samples × features."""
        settings = self._settings()
        X = _sized(self._validated(X, reset=True))
        samples, features = X.shape
        if samples < 2:
            raise InputError(f"PCA needs at least 2 samples, and n_samples={samples}.")
        asked = min(X.shape) if self.n_components is None else self.n_components
        if asked > min(X.shape):
            raise SettingsError(f"n_components={asked} is more than min(n_samples={samples}, n_features={features}).")
        keeps = features <= _KEPT_FEATURES and (settings["solver"] == "auto" or _forms_moments(settings["solver"]))
        try:
            model = api.fit(X, n_components=asked, scores=False, updatable=keeps, **settings)
        except GapError:
            raise InputError(_HAS_GAPS) from None
        dataset = model.dataset
        if (dataset.attrs["n_samples"], dataset.attrs["n_features"]) != X.shape:
            raise InputError(_HAS_GAPS)
        components, variance, mean = (
            dataset[name].to_numpy() for name in ("components", "explained_variance", "feature_mean")
        )
        self._keep(components, variance, mean, float(dataset["total_variance"]), samples)
        self._summary = _summary_of(model) if keeps else None
        if not keeps and len(variance) == min(X.shape):
            whole = Mean(np.full(features, float(samples)), mean, np.zeros(features))
            self._summary = _Summary(whole, self.singular_values_[:, None] * components)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add samples. Nothing is truncated between batches, so the result is that of `fit` on all of them.

        Until there are enough samples, there are fewer components than asked for.
        """
        self._settings()
        first = not hasattr(self, "components_")
        X = self._validated(X, reset=first)
        if not first and self._summary is None:
            raise SettingsError(
                f"fit kept only {self.n_components_} components of this data, so more samples cannot be added "
                "exactly. Use partial_fit from the first batch on."
            )
        if (self.n_components or 0) > X.shape[1]:
            raise SettingsError(f"n_components={self.n_components} is more than n_features={X.shape[1]}.")
        summary = _summarised(X)
        if not first and self._summary is not None:
            summary = self._summary.merge(summary)
        samples = int(summary.mean.samples[0])
        _, singular, components = scipy.linalg.svd(summary.root, full_matrices=False)
        variance = singular**2 / max(samples - 1, 1)
        count = min(samples, X.shape[1])
        if isinstance(self.n_components, Integral):
            count = min(count, int(self.n_components))
        elif self.n_components is not None:
            count = int(np.argmax(np.cumsum(variance) >= self.n_components * variance.sum() * (1 - 1e-12))) + 1
        components = (
            components[:count] * Leaders.of([np.arange(X.shape[1])] * count, components[:count]).signs()[:, None]
        )
        rounding = 16 * np.finfo(float).eps * (singular[0] + np.sqrt(samples) * np.linalg.norm(summary.mean.value))
        kept = np.where(singular > rounding, variance, 0)[:count]
        self._keep(components, kept, summary.mean.value, variance.sum(), samples)
        self._summary = summary
        return self

    def transform(self, X: Any) -> Any:
        """The scores of X. A whitened component without variance gives 0."""
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        directions = self.components_.T
        if self.whiten:
            directions = directions / np.where(self.explained_variance_ > 0, np.sqrt(self.explained_variance_), np.inf)
        if isinstance(X, da.Array):
            return ((X - self.mean_) @ directions).astype(X.dtype)
        return np.vstack([tile @ directions for tile in _centred_tiles(X, self.mean_)], dtype=X.dtype)

    def inverse_transform(self, X: Any) -> Any:
        """The data that the scores X stand for."""
        check_is_fitted(self)
        X = _lazy_matrix(X) if is_dask_collection(X) else check_array(X, dtype=_ACCEPTED["dtype"])
        if X.shape[1] != self.n_components_:
            raise InputError(f"X has {X.shape[1]} columns, but there are {self.n_components_} components.")
        spread = np.sqrt(self.explained_variance_)[:, None] if self.whiten else 1
        return (X @ (spread * self.components_) + self.mean_).astype(X.dtype)

    def score_samples(self, X: Any) -> Any:
        """Each sample's log-likelihood under probabilistic PCA (Tipping and Bishop, 1999)."""
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        variance, noise = self.explained_variance_, self.noise_variance_
        others = self.n_features_in_ - self.n_components_
        singular = not variance.all() or (others > 0 and noise == 0)

        def likelihood(centred: Any) -> Any:
            scores = centred @ self.components_.T
            if singular:  # as in scikit-learn
                return 0 * scores[:, 0] - np.inf
            distance = (scores**2 / variance).sum(axis=1) + np.log(2 * np.pi * variance).sum()
            if others:
                outside = ((centred - scores @ self.components_) ** 2).sum(axis=1)
                distance = distance + outside / noise + others * np.log(2 * np.pi * noise)
            return -distance / 2

        if isinstance(X, da.Array):
            return likelihood(X - self.mean_)
        return np.concatenate([likelihood(tile) for tile in _centred_tiles(X, self.mean_)])

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the samples."""
        return float(self.score_samples(X).mean())

    def get_covariance(self) -> Array:
        """That of the probabilistic model, features × features."""
        check_is_fitted(self)
        return self._spectral(self.explained_variance_, self.noise_variance_)

    def get_precision(self) -> Array:
        """The inverse of `get_covariance`, or its pseudo-inverse if some direction has no variance."""
        check_is_fitted(self)
        variances = np.append(self.explained_variance_, self.noise_variance_)
        inverses = 1 / np.where(variances > 0, variances, np.inf)
        return self._spectral(inverses[:-1], inverses[-1])

    def _spectral(self, along: Array, elsewhere: float) -> Array:
        matrix: Array = self.components_.T * (along - elsewhere) @ self.components_
        return matrix + elsewhere * np.eye(len(matrix))

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _settings(self) -> dict[str, Any]:
        asked = self.n_components
        valid = int(asked) >= 1 if isinstance(asked, Integral) else isinstance(asked, Real) and 0 < float(asked) < 1
        if asked is not None and not valid:
            raise SettingsError(f"n_components must be a count, a fraction between 0 and 1, or None, not {asked!r}.")
        if self.svd_solver not in _SOLVERS:
            raise SettingsError(f"Invalid svd_solver {self.svd_solver!r}. {suggestion(self.svd_solver, _SOLVERS)}")
        seed = self.random_state or 0
        return {
            "solver": _SOLVERS[self.svd_solver],
            "tolerance": self.tol or 1e-6,
            "seed": int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)),
            "memory_limit": self.memory_limit,
        }

    def _validated(self, X: Any, reset: bool) -> Any:
        if np.ma.is_masked(X):  # scikit-learn would drop the mask, and take what lies under it for data
            raise InputError(_HAS_GAPS.replace("NaN", "masked values"))
        if not is_dask_collection(X):
            return validate_data(self, X, reset=reset, **_ACCEPTED)
        matrix = _lazy_matrix(X)
        # scikit-learn would compute the data, so it sees only something with the same columns.
        like = X._meta if hasattr(X, "columns") else np.empty((0, matrix.shape[1]))
        validate_data(self, like, reset=reset, skip_check_array=True)
        return matrix

    def _keep(self, components: Array, variance: Array, mean: Array, total: float, samples: int) -> None:
        self.components_, self.explained_variance_, self.mean_ = components, variance, mean
        self.explained_variance_ratio_ = variance / (total or 1)
        self.singular_values_ = np.sqrt(variance * (samples - 1))
        self.n_components_, self.n_samples_, self.n_samples_seen_ = len(variance), samples, samples
        others = min(samples, len(mean)) - len(variance)
        self.noise_variance_ = float(max(total - variance.sum(), 0) / others) if others else 0.0


def _lazy_matrix(X: Any) -> Any:
    X = X.to_dask_array() if hasattr(X, "to_dask_array") else X if isinstance(X, da.Array) else X.data
    if X.ndim != 2:
        raise InputError(f"X must have 2 dimensions, samples and features, not {X.ndim}.")
    if X.dtype.kind == "c":
        raise InputError("Complex data not supported.")
    if np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    if scipy.sparse.issparse(X._meta):
        X = X.map_blocks(lambda block: block.toarray(), meta=np.empty((0, 0), X.dtype))
    return X if X.dtype in _ACCEPTED["dtype"] else X.astype(float)


def _sized(X: Any) -> Any:
    """Unknown chunk sizes cost one read. The copy keeps the caller's array as it was."""
    return X.copy().compute_chunk_sizes() if np.isnan(X.shape[0]) else X


def _forms_moments(solver: str) -> bool:
    return SOLVERS[solver].tall and SOLVERS[solver].costs(Shape(1, 1, 1, 8))[0].kernel.is_complete


def _tiles(X: Any) -> Iterator[Tile]:
    length = tile_length(X.shape[1], 8)
    return (tile for _, tile in cut(X, Window(), np.dtype(float), length, by_rows=True, genotypes=False, sparse=False))


def _centred_tiles(X: Any, mean: Array) -> Iterator[Array]:
    """In float64, a few rows at a time: `X @ V - mean @ V` would lose the digits of data with a large mean."""
    for tile in _tiles(X):
        Centre().apply(tile, {MEAN: mean})
        yield tile.values


def _shortened(root: Array) -> Array:
    return np.asarray(np.linalg.qr(root, mode="r")) if len(root) > root.shape[1] else root


def _summarised(X: Any) -> _Summary:
    if isinstance(X, da.Array):
        parts = [delayed(_summarised)(block) for block in X.rechunk({1: -1}).blocks.ravel()]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [delayed(_Summary.merge)(*pair) for pair in pairs] + parts[len(parts) // 2 * 2 :]
        whole: _Summary = parts[0].compute()
        if not whole.mean.samples[0]:
            raise InputError("X has no samples.")
        return whole
    features = X.shape[1]
    summary = _Summary(Mean.of_nothing(features), np.empty((0, features)))
    try:
        for tile in _tiles(X) if X.shape[0] else ():
            if tile.gaps.mask.any():
                raise InputError(_HAS_GAPS)
            summary = summary.merge(_Summary(tile.centre(), tile.values))
    except BadValueError:
        raise InputError("Input X contains infinity. Replace it first.") from None
    return summary


def _summary_of(model: Model) -> _Summary:
    _, mean, total = moments_of(model._result)
    if not isinstance(total, ScatterSum):
        return _Summary(mean, np.triu(total))
    values, vectors = np.linalg.eigh(total.matrix)
    return _Summary(mean, np.sqrt(np.maximum(values, 0))[:, None] * vectors.T)
