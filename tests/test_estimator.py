import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import decomposition
from sklearn.utils.estimator_checks import parametrize_with_checks

from pipeline import PCA, PipelineError
from tests.reference import low_rank, reference

X = low_rank(200, 12)
ATTRIBUTES = ("explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_", "noise_variance_")


def assert_like_scikit_learn(fitted, data, modes):
    expected = decomposition.PCA(modes, svd_solver="full").fit(data)
    expected.singular_values_[len(data) - 1 :] = 0  # centring takes one, where scikit-learn leaves rounding
    for name in ATTRIBUTES:
        np.testing.assert_allclose(getattr(fitted, name), getattr(expected, name), rtol=1e-6, atol=1e-12, err_msg=name)
    assert (fitted.n_components_, fitted.n_samples_) == (expected.n_components_, len(data))
    real = min(expected.n_components_, len(data) - 1)
    np.testing.assert_allclose(fitted.components_[:real], reference(data, real).components, atol=1e-6)


def never(*_, **__):
    raise AssertionError("something was computed")


@parametrize_with_checks([PCA()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("modes", [3, 0.9, None])
@pytest.mark.parametrize("data", [X, X[:8]], ids=["tall", "wide"])
def test_agrees_with_scikit_learn(data, modes):
    assert_like_scikit_learn(PCA(modes).fit(data), data, modes)


@pytest.mark.parametrize("whiten", [False, True])
def test_scores_and_their_inverse(whiten):
    ours, theirs = PCA(4, whiten=whiten).fit(X), decomposition.PCA(4, whiten=whiten).fit(X)
    signs = np.sign(np.sum(ours.components_ * theirs.components_, axis=1))
    np.testing.assert_allclose(ours.transform(X) * signs, theirs.transform(X), atol=1e-6)
    np.testing.assert_allclose(ours.inverse_transform(ours.transform(X)), theirs.inverse_transform(theirs.transform(X)))


def test_likelihood_is_that_of_probabilistic_pca():
    ours, theirs = PCA(4).fit(X), decomposition.PCA(4).fit(X)
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X), rtol=1e-6)
    np.testing.assert_allclose(ours.score(da.from_array(X, (50, 5))), theirs.score(X), rtol=1e-6)
    np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-6)
    np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-6)


@pytest.mark.parametrize("kind", ["both axes", "unknown sizes", "frame"])
def test_dask_stays_lazy(kind):
    lazy, data = da.from_array(X, (30, 5)), X
    if kind == "unknown sizes":  # with an empty chunk
        keep = (np.arange(200) // 30 != 2) & (X[:, 0] > 278)
        lazy, data = lazy[da.from_array(keep, 30)], X[keep]
    if kind == "frame":
        lazy = dd.from_pandas(pd.DataFrame(X).add_prefix("x"), npartitions=3)
    fitted = PCA(3, whiten=True).fit(lazy)
    assert_like_scikit_learn(fitted, data, 3)
    assert_like_scikit_learn(PCA(3).partial_fit(lazy), data, 3)
    with dask.config.set(scheduler=never):
        scores = fitted.transform(lazy)
        outputs = scores, fitted.inverse_transform(scores), fitted.score_samples(lazy)
    assert all(isinstance(each, da.Array) for each in outputs)
    scores, restored, _ = dask.compute(*outputs)
    expected = reference(data, 3)
    np.testing.assert_allclose(scores, expected.scores / np.sqrt(expected.variance), atol=1e-6)
    np.testing.assert_allclose(restored, expected.scores @ expected.components + data.mean(axis=0))
    if kind == "frame":
        assert fitted.feature_names_in_[-1] == "x11"


@pytest.mark.parametrize("modes", [3, 0.9, None])
def test_partial_fit_equals_a_full_fit(modes):
    data, fitted = X + 1e6, PCA(modes)
    for batch in np.split(data, [1, 2, 4, 9, 120]):
        fitted = pickle.loads(pickle.dumps(fitted.partial_fit(batch)))
        assert np.isfinite(fitted.transform(batch)).all()
    assert_like_scikit_learn(fitted, data, modes)


@pytest.mark.parametrize("solver", ["auto", "tsqr"])
def test_partial_fit_goes_on_from_fit(solver):
    assert_like_scikit_learn(PCA(2, svd_solver=solver).fit(X[:50]).partial_fit(X[50:]), X, 2)


def test_partial_fit_refuses_to_go_on_from_a_truncated_fit():
    wide = low_rank(20, 600)
    assert_like_scikit_learn(PCA().fit(wide[:10]).partial_fit(wide[10:]), wide, None)
    with pytest.raises(PipelineError, match="from the first batch"):
        PCA(2).fit(wide).partial_fit(wide)


def test_sparse_input_is_centred():
    sparse = scipy.sparse.random_array((150, 20), density=0.1, rng=0, format="csr")
    fitted = PCA(3).fit(sparse)
    assert_like_scikit_learn(fitted, sparse.toarray(), 3)
    np.testing.assert_allclose(fitted.transform(sparse), reference(sparse.toarray(), 3).scores, atol=1e-6)


def test_frames_keep_their_labels():
    frame = pd.DataFrame(X, index=np.arange(200) + 7).add_prefix("x")
    scores = PCA(2).set_output(transform="pandas").fit_transform(frame)
    assert list(scores.columns) == ["pca0", "pca1"] and scores.index.equals(frame.index)


def test_a_whitened_component_without_variance_is_zero():
    assert not PCA(whiten=True).fit_transform(X[:5])[:, -1].any()


@pytest.mark.parametrize("gap", [np.s_[3, 4], np.s_[:, 4], np.s_[3]])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_gaps_in_dask_arrays_are_refused(gap, method):
    data = X.copy()
    data[gap] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        getattr(PCA(2), method)(da.from_array(data, (50, 12)))


@pytest.mark.parametrize("arguments", [{"n_components": each} for each in (0, 13, 1.5, "mle")] + [{"svd_solver": "x"}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        PCA(**arguments).fit(X)


def test_replaces_dask_ml_in_a_search():
    from dask_ml.decomposition import PCA as Theirs
    from dask_ml.model_selection import GridSearchCV
    from dask_ml.preprocessing import StandardScaler
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    assert Theirs().get_params().items() <= PCA().get_params().items()
    lazy, target = da.from_array(X, (50, 12)), reference(X, 5).scores[:, 3]
    ours, theirs = (
        make_pipeline(StandardScaler(), each(3, svd_solver="full")).fit_transform(lazy) for each in (PCA, Theirs)
    )
    np.testing.assert_allclose(abs(ours), abs(theirs), atol=1e-6)
    search = GridSearchCV(make_pipeline(PCA(), Ridge()), {"pca__n_components": [2, 5]}, cv=2)
    search.fit(lazy, da.from_array(target, 50))
    assert search.best_params_ == {"pca__n_components": 5} and search.best_score_ > 0.99


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_masked_values_are_no_data(method):
    x = np.ma.masked_greater(np.random.default_rng(0).random((20, 4)), 0.9)
    with pytest.raises(ValueError, match="masked"):
        getattr(PCA(2), method)(x)
