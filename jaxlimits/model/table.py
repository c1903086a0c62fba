"""A sparse matrix stored as dense tiles, so that applying it is one batched product."""

import numpy as np

from jaxlimits.numerics.arrays import Array, matmul, pytree, rows, scatter, static

_TILE_ROWS = (16, 32, 64, 128)
# Fetching a row of the operand costs about as much as this many multiplications with it.
_FETCH_COST = 24


@pytree
class Table:
    """Runs of rows, each stored densely over only the columns that it uses."""

    tiles: Array  # [tile, row, column]
    columns: Array  # [tile, column]
    height: int = static()

    def __matmul__(self, operand: Array) -> Array:
        if len(self.tiles) == 1:
            return matmul(self.tiles[0], rows(operand, self.columns[0]))
        product = matmul(self.tiles, rows(operand, self.columns))
        return product.reshape(-1, operand.shape[-1])[: self.height]

    @staticmethod
    def from_entries(height: int, row: Array, column: Array, values: Array) -> "Table":
        """The matrix with values[i] added at (row[i], column[i]), tiled in the cheapest way."""
        width = int(column.max()) + 1

        def layout(size: int) -> tuple[float, int, Array, Array]:
            used, slot = np.unique(row // size * width + column, return_inverse=True)
            count = -(-height // size)
            cost = count * np.bincount(used // width).max() * (size + _FETCH_COST)
            return cost * (1.5 if count > 1 else 1.0), size, used, slot

        sizes = [height, *(size for size in _TILE_ROWS if 4 * size <= height)]
        _, size, used, slot = min(map(layout, sizes), key=lambda option: option[0])
        tile = used // width
        position = np.arange(len(used)) - np.searchsorted(tile, tile)
        columns = np.zeros((-(-height // size), padded(position.max() + 1)), np.int32)
        columns[tile, position] = used % width
        shape = (len(columns), size, columns.shape[1])
        tiles = scatter(shape, (row // size, row % size, position[slot]), values)
        return Table(tiles, columns, height)


def padded(size: int) -> int:
    """A slightly larger round size, so that similar models share one compiled program."""
    step = max(1, 1 << max(int(size).bit_length() - 3, 0))
    return -(-int(size) // step) * step
