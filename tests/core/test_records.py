import gc
import io
import weakref

import numpy as np
import pytest

from pipeline.core import records
from pipeline.core.moments import Census


def saved(value):
    file = io.BytesIO()
    records.dump(value, file)
    return file.getvalue()


def test_a_record_comes_back_as_it_was():
    fortran = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    data = saved((Census(3, np.arange(4)[::2], np.zeros(0, int)), fortran, None, "text"))
    census, matrix, nothing, text = records.load(io.BytesIO(data), len(data))
    assert (type(census), census.lines, census.seen.tolist(), nothing, text) == (Census, 3, [0, 2], None, "text")
    assert matrix.flags.f_contiguous and (matrix == fortran).all()


def test_every_cut_and_every_changed_byte_is_noticed():
    data = saved(Census(3, np.arange(4), np.ones(4)))
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError):
                records.load(io.BytesIO(damaged), len(damaged))


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_saving_and_loading_keep_nothing_alive(no_collection):
    array = np.ones(4)
    data = saved((array,))
    records.digest((array,))
    file = io.BytesIO(data)
    records.load(file, len(data))
    references = [weakref.ref(array), weakref.ref(file)]
    del array, file
    assert all(each() is None for each in references)
