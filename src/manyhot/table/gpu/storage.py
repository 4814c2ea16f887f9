"""Memory for a GPU's rows that grows without moving them, and may go on in the host's."""

import math

import torch
from torch import Tensor

from manyhot.kernels.gpu import embedding
from manyhot.kernels.gpu.jit import blocks, constant
from manyhot.kernels.gpu.pooling import RowSource
from manyhot.table.gpu.streams import retire

_PAGE_BYTES = 256 << 10
# Pages are allocated in blocks, which double up to the first size. The second is for a sudden need.
# Both are powers of two, to which torch rounds pinned memory up.
_USUAL_BLOCK_BYTES = 32 << 20
_LARGEST_BLOCK_BYTES = 256 << 20
# Every allocation starts on a multiple of this many bytes.
_ALIGNMENT = 64
# A row is padded to whole cache lines, or else to whole vectors, if that adds at most this share.
_PADDING_SHARES = {_ALIGNMENT: 1 / 8, 16: 1 / 4}


class Pages:
    """Rows of `width` numbers, unset at first. Those from `device_rows` on lie in pinned memory.

    Kernels reach a row from `memory`, which is address zero, by its place.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, device: torch.device, device_rows: int | None = None
    ) -> None:
        if torch.version.hip and device.type != "cpu":
            # Triton takes offsets from a small tensor for 32 bits there, and places reach further.
            raise ValueError("a growing table does not run on ROCm; keep it on the CPU")
        self.dtype = dtype
        self.device = device
        self._stride = _padded(width, dtype.itemsize)
        self.unit = math.gcd(self._stride, _ALIGNMENT // dtype.itemsize)
        self.row_bytes = self._stride * dtype.itemsize
        page_bits = max(_PAGE_BYTES // self.row_bytes, 1).bit_length() - 1
        self._page_rows = 1 << page_bits
        self.device_rows = (
            math.inf if device_rows is None else device_rows >> page_bits << page_bits
        )
        self.capacity = 0
        self._blocks: list[Tensor] = []
        # Made in inference mode, they could not be written outside it.
        with torch.inference_mode(False):
            self.memory = torch.empty(0, dtype=dtype, device=device)
            self._page_places = torch.empty(0, dtype=torch.int64, device=device)
            root = torch.zeros(1, dtype=torch.int64, device=device)
        shape = page_bits, self._stride // self.unit, self.unit
        self.paging = embedding.Paging(root, *map(constant, shape))

    @property
    def nbytes(self) -> int:
        return self.capacity * self.row_bytes

    def reserve(self, rows: int) -> None:
        """Make room for this many rows. It waits for nothing."""
        while self.capacity < rows:
            usual = min(self.capacity, _USUAL_BLOCK_BYTES // self.row_bytes)
            wanted = max(blocks(rows - self.capacity, self._page_rows) * self._page_rows, usual)
            wanted = min(wanted, _LARGEST_BLOCK_BYTES // self.row_bytes)
            if self.capacity < self.device_rows:
                wanted = int(min(wanted, self.device_rows - self.capacity))
            with torch.inference_mode(False):
                self._add_block(max(wanted // self._page_rows, 1))

    def trim(self, rows: int) -> None:
        """Free the blocks beyond this many rows."""
        while self._blocks and self.capacity - len(self._blocks[-1]) >= rows:
            self._retire_blocks(self._blocks[-1])
            self.capacity -= len(self._blocks.pop())

    def retire(self) -> None:
        """Let queued work finish with the pages, which are about to be dropped."""
        self._retire_blocks(*self._blocks, self._page_places, self.paging.root)

    def locate(self, rows: Tensor) -> Tensor:
        return embedding.locate(rows, self.paging)

    def source(self, places: Tensor, memory: Tensor | None = None) -> RowSource:
        """The rows at these places, as numbers of the type of `memory`, which is no wider."""
        memory = self.memory if memory is None else memory
        return RowSource(
            memory, constant(self.unit * self.dtype.itemsize // memory.itemsize), places
        )

    def read(self, rows: Tensor, span: slice) -> Tensor:
        """A copy of these columns, with zeros for a negative row."""
        out = self.memory.new_empty(len(rows), span.stop - span.start)
        embedding.gather(self.source(self.locate(rows)), span.start, out)
        return out

    def write(self, rows: Tensor, column: int, values: Tensor) -> None:
        """Set these distinct rows from `column` on."""
        values = values.to(self.dtype).contiguous()
        embedding.scatter(values, self.source(self.locate(rows)), column)

    def _add_block(self, pages: int) -> None:
        shape = pages * self._page_rows, self._stride
        if self.capacity < self.device_rows:
            block = self.memory.new_empty(shape)
        else:
            is_cuda = self.memory.is_cuda
            block = torch.empty(shape, dtype=self.dtype, device="cpu", pin_memory=is_cuda)
        first = self.capacity // self._page_rows
        if first + pages > len(self._page_places):
            longer = self._page_places.new_empty(2 * (first + pages))
            longer[:first] = self._page_places[:first]
            self.paging.root.fill_(longer.data_ptr())
            retire(self._page_places)
            self._page_places = longer
        place = block.data_ptr() // (self.unit * self.dtype.itemsize)
        page_units = self._page_rows * self._stride // self.unit
        places = torch.arange(pages, device=self.device) * page_units + place
        self._page_places[first : first + pages] = places
        self._blocks.append(block)
        self.capacity += len(block)

    def _retire_blocks(self, *tensors: Tensor) -> None:
        retire(*tensors)
        if self.memory.is_cuda and any(x.is_cpu for x in tensors):
            # Torch does not know that kernels use pinned memory.
            torch.cuda.synchronize(self.device)


def _padded(width: int, itemsize: int) -> int:
    for size, share in _PADDING_SHARES.items():
        padding = -width % (size // itemsize)
        if padding <= width * share:
            return width + padding
    return width
