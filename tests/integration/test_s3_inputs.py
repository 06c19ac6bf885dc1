"""Inputs that are read in place from a real S3 server, and the requests that a fit makes."""

import json
import time
import uuid

import numpy as np
import pytest
import scipy.sparse
import xxhash
import zarr

import pipeline
from pipeline.core import retries
from pipeline.core.location import Location
from pipeline.errors import InputError, PipelineError
from pipeline.runtime import machine
from pipeline.runtime.threads import ThreadRuntime
from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.integration.proxy import FAULTS, proxy_to
from tests.integration.stack import KEY, SECRET
from tests.reference import assert_matches, low_rank, reference
from tests.runtime.processes import Cluster, wait_until
from tests.sources import test_engines, test_plink
from tests.sources.test_engines import DATA

pytestmark = test_engines.pytestmark
_OF_THE_PASSES = ("in.zarr/c/", "/segments/0", "/scores/c/", "/lock/1.beat")


@pytest.fixture
def folder(stack, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.002)
    return Location.of(f"s3://pca/{uuid.uuid4().hex}", stack.storage_options)


@pytest.fixture
def proxy(folder):
    with proxy_to(folder.options["endpoint_url"]) as proxy:
        proxy.options = {**folder.options, "endpoint_url": proxy.url}
        yield proxy


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        cluster = Cluster(tmp_path_factory.mktemp("cluster"))
        cluster.add()
    yield cluster
    cluster.close()


def made(kind, local, folder):
    """Puts DATA there. Returns the input and its settings."""
    name, settings = f"in.{kind}", {}
    if kind in ("nc", "nc3"):
        for year, part in DATA.groupby("time.year"):
            encoding = {"sst": {"zlib": True, "chunksizes": (4, 7, 6)}} if kind == "nc" else {}
            form = "NETCDF4" if kind == "nc" else "NETCDF3_CLASSIC"
            part.to_netcdf(local / f"{year}.nc", format=form, encoding=encoding, unlimited_dims="time")
        name = "*.nc"
    elif kind == "grib":
        (local / name).write_bytes(b"".join(test_engines.grib(DATA)))
        settings = {"engine": "cfgrib"}
    elif kind == "tif":
        test_engines.geotiff(local / name, DATA.values)
        settings = {"engine": "rasterio"}
    elif kind == "json":
        test_engines.references(local, folder.url)
        name, settings = "refs.json", {"engine": "kerchunk"}
    elif kind == "icechunk":
        from tests.sources.test_repositories import commit, icechunk

        repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(local / name)))
        repository.create_tag("v1", commit(repository, DATA))
        commit(repository, DATA * 2)
        name += "@v1"
    else:
        zarr.create_array(local / name, data=DATA.values, chunks=(5, 7, 12))
    upload(local, folder)
    return f"{folder}/{name}", settings


def upload(local, folder):
    for name in Location.of(local).files():
        (folder / name).write((local / name).read_bytes())


@pytest.mark.parametrize("kind", ["nc", "nc3", "grib", "tif", "json", "icechunk"])
def test_fit_on_a_cluster_and_transform_on_threads(kind, tmp_path, folder, cluster, caplog):
    url, settings = made(kind, tmp_path, folder)
    shared = {"storage_options": folder.options}
    with caplog.at_level("INFO"):
        output = tmp_path / "out.zarr"
        pipeline.fit(url, n_components=3, output=output, scheduler=cluster.address, **settings, **shared)
        model = pipeline.load(output)
        np.testing.assert_allclose(model.transform(url, **shared), model.dataset.scores, atol=1e-3)
    assert_matches(model, reference(DATA, 3))
    assert model.dataset.attrs["fingerprint"]
    kept = caplog.text + (output / "zarr.json").read_text()
    assert KEY not in kept and SECRET not in kept


def test_plink_and_anndata(tmp_path, folder, cluster):
    calls, counts = test_plink.cohort(), np.round(np.abs(low_rank(80, 30, mean=0)))
    for number, part in enumerate((slice(0, 100), slice(100, 200))):
        test_plink.write(tmp_path / f"chr{number}", calls[:, part], test_plink.sites()[part])
    cells = pytest.importorskip("anndata").AnnData(scipy.sparse.csr_matrix(counts))
    cells.write_h5ad(tmp_path / "cells.h5ad", compression="gzip")
    upload(tmp_path, folder)
    shared = {"storage_options": folder.options, "scheduler": cluster.address}
    model = pipeline.fit(f"{folder}/chr*.bed", **test_plink.BINOMIAL, **shared)
    assert_matches(model, reference(test_plink.standardised(calls), 3))
    assert_matches(pipeline.fit(f"{folder}/cells.h5ad", n_components=3, **shared), reference(counts, 3))


def test_local_references_to_a_store_take_the_storage_options(tmp_path, folder):
    made("json", tmp_path, folder)
    model = pipeline.fit(tmp_path / "refs.json", engine="kerchunk", n_components=3, storage_options=folder.options)
    assert_matches(model, reference(DATA, 3))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["nc", "zarr", "icechunk"])
def test_failed_reads_are_tried_again(kind, fault, tmp_path, folder, proxy):
    url, _ = made(kind, tmp_path, folder)
    field = next(iter(open_source(url, Request(), proxy.options).fields.values()))
    proxy.requests.clear()
    proxy.fail_once_each(fault)
    np.testing.assert_array_equal(field.read(), DATA)
    assert len(proxy.requests) == 2 * len({each[:3] for each in proxy.requests}) > 0


@pytest.mark.parametrize("shorter", [False, True])
def test_a_replaced_object_is_an_error(tmp_path, folder, shorter):
    url, _ = made("nc3", tmp_path, folder)
    field, data = open_source(url, Request(), folder.options).fields["sst"], (folder / "2001.nc").read()
    (folder / "2001.nc").write(data[:10] if shorter else data[::-1])
    with pytest.raises(InputError, match=r"2001\.nc changed while"):
        field.read()


def _unlabelled(folder):
    zarr.create_array(folder.zarr_store(read_only=False), data=low_rank(40, 6), chunks=(10, 6))
    return lambda: open_source(folder.url, Request(), folder.options).fingerprint()


def test_only_other_bytes_change_the_fingerprint(folder):
    fingerprint, chunk = _unlabelled(folder), folder / "c/0/0"
    before, written = fingerprint(), folder.fs.modified(chunk.path)

    def is_written_later():  # as when a write that timed out lands after its retry
        chunk.write(chunk.read())
        return folder.fs.modified(chunk.path) > written

    wait_until(is_written_later, pause=0.3)
    assert fingerprint() == before
    chunk.write(chunk.read()[::-1])
    assert fingerprint() != before


def test_the_fingerprint_is_the_same_in_every_time_zone(folder):
    fingerprint, seen = _unlabelled(folder), set()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for zone in ("UTC0", "CET-1"):
                patch.setenv("TZ", zone)
                time.tzset()
                seen.add(fingerprint())
    finally:
        time.tzset()
    assert len(seen) == 1


def test_a_result_of_the_first_release_still_knows_its_input(folder):
    _unlabelled(folder)
    model = pipeline.fit(folder.url, updatable=True, storage_options=folder.options)
    stamps = (
        f"0 {path.removeprefix(folder.path)} {[each['size'], each['ETag'], None, each['LastModified'], None, None]}"
        for path, each in folder.fs.find(folder.path, detail=True).items()
    )
    older = f"{sum(xxhash.xxh3_128_intdigest(each.encode()) for each in stamps) % 2**128:032x}"
    seen = {"batches": [], "inputs": [[0, xxhash.xxh3_64_hexdigest(f"{older} ".encode())]]}
    model.dataset.attrs.update(fingerprint=older, seen=json.dumps(seen))
    assert open_source(folder.url, Request(), folder.options).has_fingerprint(older)
    with pytest.raises(InputError, match="already holds"):
        model.update(folder.url, storage_options=folder.options)


@pytest.mark.parametrize("kind", ["nc", "icechunk"])
def test_a_wrong_secret_is_in_no_message(kind, tmp_path, folder):
    url, _ = made(kind, tmp_path, folder)
    with pytest.raises(PipelineError, match="credentials") as caught:
        pipeline.fit(url, storage_options={**folder.options, "secret": "wrong-secret"})
    assert not [word for word in (KEY, "wrong-secret") if word in str(caught.value)]


def test_a_tall_fit_seldom_waits_for_one_request_alone(folder, proxy, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    data = low_rank(32_000, 64).astype(np.float32)
    zarr.create_array((folder / "in.zarr").zarr_store(read_only=False), data=data, chunks=(500, 64))
    proxy.delay, folds, execute = 0.05, [], ThreadRuntime._execute

    def noting(runtime, job, *more):
        folds.extend([runtime.threads] * job.scan.remote)
        return execute(runtime, job, *more)

    monkeypatch.setattr(ThreadRuntime, "_execute", noting)
    model = pipeline.fit(
        f"{folder}/in.zarr", n_components=3, output=f"{folder}/out.zarr", storage_options=proxy.options
    )
    assert model.dataset.explained_variance.size == 3  # its small variables are loaded together
    chunks = [each for each in proxy.requests if "in.zarr/c/" in each.target]
    assert len(chunks) <= 2 * 64  # one request for a chunk in each pass
    assert folds == [6, 6]
    around = [each for each in proxy.serial if not any(word in each.target for word in _OF_THE_PASSES)]
    assert len(around) <= 75
    assert_matches(model, reference(data, 3))
