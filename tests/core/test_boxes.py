import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.boxes import Axis, Grid, outer_index

grids = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=5), min_size=1, max_size=3).map(
    lambda lengths: Grid(tuple(map(Axis.of_lengths, lengths)))
)


@given(grids, st.integers(1, 200))
def test_coalesced_boxes_cover_the_array_once_and_never_cut_a_chunk(grid, cells):
    joined, visits = grid.coalesced(cells), np.zeros(grid.shape, int)
    for number in range(joined.count):
        visits[joined.box(number)] += 1
    assert (visits == 1).all() and joined.cells <= max(cells, grid.cells)
    for coarse, fine in zip(joined.axes, grid.axes, strict=True):
        assert set(np.cumsum(coarse.lengths())) <= set(np.cumsum(fine.lengths()))


@given(grids, st.data())
def test_an_index_split_by_boxes_reads_what_numpy_does(grid, data):
    array = np.arange(np.prod(grid.shape)).reshape(grid.shape)
    index = tuple(
        np.array(data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=6))) for size in grid.shape
    )
    gathered = np.full([len(each) for each in index], -1)
    for place, within, target in grid.split(index):
        gathered[outer_index(target)] = array[grid.box_at(place)][outer_index(within)]
    np.testing.assert_array_equal(gathered, array[np.ix_(*index)])
