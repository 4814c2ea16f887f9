"""Device memory for rows that grows without holding them twice."""

import math

import torch
from torch import Tensor

from manyhot.kernels.gpu import embedding
from manyhot.kernels.gpu.jit import blocks, constant
from manyhot.kernels.gpu.pooling import Source
from manyhot.table.gpu.streams import retire

_PAGE_BYTES = 32 << 20
_FEWEST_ROWS = 64
# Every allocation starts on a multiple of this many bytes.
_ALIGNMENT = 64
# A row is padded to whole cache lines, or else to whole vectors, if that adds at most this share.
_PADDING_SHARES = {_ALIGNMENT: 1 / 8, 16: 1 / 4}


class Pages:
    """Rows of `width` numbers, unset at first. Only the first page grows by copying.

    Kernels reach all pages from the lowest, by a row's *place*: its distance from there, in units.
    """

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        if torch.version.hip and device.type != "cpu":
            # Triton takes offsets from a small tensor for 32 bits there, and places reach further.
            raise ValueError("a growing table does not run on ROCm; keep it on the CPU")
        self.dtype = dtype
        self.device = device
        self._stride = _padded(width, dtype.itemsize)
        self._unit = math.gcd(self._stride, _ALIGNMENT // dtype.itemsize)
        self.row_bytes = self._stride * dtype.itemsize
        self._page_bits = max(_PAGE_BYTES // self.row_bytes, 1).bit_length() - 1
        self._page_rows = 1 << self._page_bits
        self._pages: list[Tensor] = []
        self._adopt([self._new_page(min(_FEWEST_ROWS, self._page_rows))])

    @property
    def nbytes(self) -> int:
        return sum(page.nbytes for page in self._pages)

    def reserve(self, rows: int) -> None:
        """Make room for this many rows. Places found earlier may no longer hold."""
        pages = self._pages
        if len(pages[0]) < min(rows, self._page_rows):
            larger = self._new_page(min(max(rows, 2 * len(pages[0])), self._page_rows))
            larger[: len(pages[0])] = pages[0]
            pages = [larger]
        lacking = blocks(rows, self._page_rows) - len(pages)
        if lacking > 0:
            pages = pages + [self._new_page(self._page_rows) for _ in range(lacking)]
        if pages is not self._pages:
            self._adopt(pages)

    def trim(self, rows: int) -> None:
        """Free the pages beyond this many rows."""
        kept = max(blocks(rows, self._page_rows), 1)
        if kept < len(self._pages):
            self._adopt(self._pages[:kept])

    def retire(self) -> None:
        """Call this before dropping the pages."""
        retire(*self._pages, self._page_places)

    def source(self, rows: Tensor, column: int = 0) -> Source:
        """These rows, from `column` on. It holds until the room next changes."""
        row_units = self._stride // self._unit
        places = embedding.locate(rows, self._page_places, self._page_bits, row_units)
        return Source(self._lowest[column:], constant(self._unit), places)

    def source_as(self, rows: Tensor, dtype: torch.dtype) -> Source:
        """These rows, with their memory taken for numbers of `dtype`, which is no wider."""
        memory, unit, places = self.source(rows)
        per_cell = self.dtype.itemsize // dtype.itemsize
        return Source(memory.view(dtype), constant(unit.value * per_cell), places)

    def read(self, rows: Tensor, span: slice) -> Tensor:
        """A copy of these columns, in the shape of `rows`, with zeros for a negative row."""
        out = self._lowest.new_empty(*rows.shape, span.stop - span.start)
        embedding.gather(self.source(rows.view(-1), span.start), out.view(-1, out.shape[-1]))
        return out

    def write(self, rows: Tensor, column: int, values: Tensor) -> None:
        """The rows must be distinct."""
        embedding.scatter(values.to(self.dtype).contiguous(), self.source(rows, column))

    def _new_page(self, rows: int) -> Tensor:
        # Made in inference mode, it could not be written outside it.
        with torch.inference_mode(False):
            return torch.empty(rows, self._stride, dtype=self.dtype, device=self.device)

    def _adopt(self, pages: list[Tensor]) -> None:
        if self._pages:
            # Only the first page is ever replaced, and only the last are dropped.
            retire(self._page_places, self._pages[0], *self._pages[len(pages) :])
        lowest = min(pages, key=Tensor.data_ptr)
        unit_bytes = self._unit * self.dtype.itemsize
        places = [(page.data_ptr() - lowest.data_ptr()) // unit_bytes for page in pages]
        self._page_places: Tensor = torch.tensor(places, device=self.device)
        self._pages = pages
        self._lowest = lowest.view(-1)


def _padded(width: int, itemsize: int) -> int:
    for size, share in _PADDING_SHARES.items():
        padding = -width % (size // itemsize)
        if padding <= width * share:
            return width + padding
    return width
