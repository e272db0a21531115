"""Address spaces: which bytes an address names, and whether a thread may touch them.

Every buffer lies in the middle of its own 1 TiB window of addresses. A pointer's high bits therefore say
which buffer it came from, however far it has strayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from . import remote
from .addresses import Access, Pattern, Pointer
from .global_races import GlobalChecker
from .machine import Array, Machine, first, value_of
from .parse import Variable
from .races import SharedChecker

WINDOW_BITS = 40
SHARED_WINDOW, LOCAL_WINDOW, FIRST_BUFFER_WINDOW = 1, 2, 3
SHARED_GAP = 128  # unowned bytes around each shared array, to catch an index that runs into its neighbour
REMEMBERED_PATTERNS = 16
UNSET = 0xFF  # fills fresh memory: NaN in every floating-point format


@dataclass
class Buffer:
    """A pointer argument: the parameter's name, and the bytes it may reach as a 1-D uint8 array."""

    name: str
    data: Array
    buffers: dict[int, "Buffer"] = field(default_factory=dict)  # if it holds pointers: one for each offset


@dataclass
class TensorMap:
    """The argument for a TMA descriptor. Dimensions go innermost first, and a box's rows are 128 bytes."""

    memory: Buffer
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all dimensions but the innermost
    box: tuple[int, ...]


@dataclass
class Struct:
    """An argument that holds pointers: its bytes, and a buffer for each pointer's offset."""

    data: bytes
    buffers: dict[int, Buffer]


Argument = Buffer | TensorMap | Struct | bytes


class Region(NamedTuple):
    name: str
    data: Array
    base: int  # the simulated address of data[0]
    space: str
    tensor_map: TensorMap | None = None
    is_table: bool = False  # of pointers


NOWHERE = Region("", np.zeros(0, np.uint8), 0, "global")


class Place(NamedTuple):
    """Where an access lands: its threads touch `cells[indices]`. Idle threads have harmless indices."""

    access: Access
    cells: Array
    indices: Array


@cache
def cell_type(width: int) -> np.dtype[Any]:
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")


def _middle(window: int) -> int:
    return (2 * window + 1) << (WINDOW_BITS - 1)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout:
    """The addresses of a kernel's variables."""

    def __init__(self, variables: list[Variable]) -> None:
        self.parameters = [variable for variable in variables if variable.space == "param"]
        self.shared = [variable for variable in variables if variable.space == "shared"]
        self.addresses: dict[str, int] = {}
        self.regions: dict[int, Region] = {}
        self.local_size, shared_end = 0, 0
        for variable in variables:
            if variable.space == "local":
                address = _round_up(self.local_size, variable.align)
                self.local_size = _round_up(address + variable.size, 32)
            elif variable.space == "shared":
                address = _round_up(shared_end + SHARED_GAP, max(variable.align, SHARED_GAP))
                shared_end = address + variable.size
            else:
                window = FIRST_BUFFER_WINDOW + len(self.regions)
                address = _middle(window)
                data = np.frombuffer(bytearray(variable.initial.ljust(variable.size, b"\0")), np.uint8)
                self.regions[window] = Region(variable.name, data, address, variable.space)
            self.addresses[variable.name] = address
        # All `extern __shared__` arrays start at one address, after the static ones.
        dynamic = [variable.name for variable in self.shared if variable.size == 0]
        self.dynamic_start = _round_up(shared_end + SHARED_GAP, 1024 if dynamic else SHARED_GAP)
        self.addresses.update(dict.fromkeys(dynamic, self.dynamic_start))

    def shared_size(self, dynamic_bytes: int) -> int:
        return _round_up(self.dynamic_start + dynamic_bytes, SHARED_GAP)

    def bind(self, args: Sequence[Argument]) -> dict[int, Region]:
        """The regions of one launch, by window: the kernel's own, its parameters and its buffers."""
        if len(args) != len(self.parameters):
            raise TypeError(f"args: the kernel takes {len(self.parameters)} arguments, not {len(args)}")
        regions = dict(self.regions)
        for i, (parameter, arg) in enumerate(zip(self.parameters, args, strict=True)):
            tensor_map = arg if isinstance(arg, TensorMap) else None
            if isinstance(arg, TensorMap):
                if arg.box[0] * arg.element_bytes != 128:
                    raise ValueError(f"args[{i}]: give the box of {arg.memory.name} rows of 128 bytes")
                arg = bytes(128)
            elif isinstance(arg, Buffer):
                arg = _add_buffer(regions, arg, i)
            elif isinstance(arg, Struct):
                data = bytearray(arg.data)
                for offset, buffer in arg.buffers.items():
                    data[offset : offset + 8] = _add_buffer(regions, buffer, i)
                arg = bytes(data)
            if len(arg) != parameter.size:
                raise TypeError(f"args[{i}]: the kernel takes {parameter.size} bytes here, not {len(arg)}")
            window = self.addresses[parameter.name] >> WINDOW_BITS
            regions[window] = regions[window]._replace(
                data=np.frombuffer(bytearray(arg), np.uint8), tensor_map=tensor_map
            )
        return regions

    def windows_behind(self, symbols: set[str] | None, regions: dict[int, Region]) -> set[int]:
        """The windows of these variables, and of all that they point to. None stands for every variable."""
        if symbols is None or any(region.is_table for region in regions.values()):
            return set(regions)
        windows = {self.addresses[symbol] >> WINDOW_BITS for symbol in symbols} & regions.keys()
        for data in [regions[window].data for window in windows if regions[window].space == "param"]:
            windows.update((data[: len(data) // 8 * 8].view(np.uint64) >> WINDOW_BITS).tolist())
        return windows


def _add_buffer(regions: dict[int, Region], buffer: Buffer, i: int) -> bytes:
    """Gives argument i's buffer a window, and returns the pointer to it."""
    if buffer.data.dtype != np.uint8 or buffer.data.ndim != 1 or not buffer.data.flags.c_contiguous:
        raise TypeError(f"args[{i}]: pass the data of {buffer.name} as a contiguous 1-D uint8 array")
    for offset, inner in buffer.buffers.items():
        buffer.data[offset : offset + 8] = list(_add_buffer(regions, inner, i))
    window = FIRST_BUFFER_WINDOW + len(regions)
    base = _middle(window) + buffer.data.ctypes.data % 256  # keeps the real pointer's alignment
    regions[window] = Region(buffer.name, buffer.data, base, "global", is_table=bool(buffer.buffers))
    return base.to_bytes(8, "little")


def _in_region(region: Region, access: Access) -> Place:
    cells = region.data[access.low - region.base : access.high - region.base].view(cell_type(access.width))
    return Place(access, cells, access.pattern.indices(access.width))


class Memory:
    """All memory that a batch of blocks can reach."""

    def __init__(
        self,
        m: Machine,
        layout: Layout,
        regions: dict[int, Region],
        dynamic_bytes: int,
        grain: int,
        checker: GlobalChecker,
    ) -> None:
        self.m, self.regions, self.checker, self.order = m, regions, checker, checker.order
        self.shared_size, self.local_size = layout.shared_size(dynamic_bytes), layout.local_size
        self.shared_data = np.full(m.blocks * self.shared_size, UNSET, np.uint8)
        self.local_data = np.full(m.blocks * m.threads * self.local_size, UNSET, np.uint8)
        arrays = [(v.name, layout.addresses[v.name], v.size or dynamic_bytes) for v in layout.shared]
        self.shared: SharedChecker = SharedChecker(
            m, arrays, self.shared_size, dynamic_bytes, grain, checker.roles
        )
        self.patterns: dict[tuple[int, int], Pattern] = {}

    def locate(
        self,
        space: str,
        threads: Array,
        pointer: Pointer,
        width: int,
        verb: str,
        value: Array | None = None,
        owner: Array | None = None,
    ) -> list[Place]:
        """Checks and counts an access of `width` bytes per thread.

        There is one place for each buffer that the threads point into: nearly always a single one. For the
        shared memory of other blocks, `owner` has the row of the block that each one reaches.
        """
        register, offset = pointer
        pattern = self._pattern(register, threads)
        low = pattern.lowest + offset
        access = Access(verb, threads, pattern, width, low, low + pattern.extent + width, self.m.where, value)
        place: Callable[[Access], Place]
        if space == "shared" and self.shared.clocked and access.high > remote.LOWEST_MAPPED:
            owners = remote.by_owner(self.m, access, pointer)
            return [self.locate(space, part, at, width, verb, value, row)[0] for part, at, row in owners]
        if space == "shared":
            place = self._shared if owner is None else partial(self._remote, owner)
        elif space == "local":
            place = self._local
        elif (window := low >> WINDOW_BITS) != (low + pattern.extent) >> WINDOW_BITS:
            lowest = pattern.relative.view(np.uint64) < ((window + 1) << WINDOW_BITS) - low
            parts = threads & lowest, threads & ~lowest
            return [place for part in parts for place in self.locate(space, part, pointer, width, verb, value)]
        elif space == "generic" and window in (SHARED_WINDOW, LOCAL_WINDOW):
            space = "shared" if window == SHARED_WINDOW else "local"
            return self.locate(space, threads, (register, offset - (window << WINDOW_BITS)), width, verb, value)
        else:
            place = self._global
        if (pattern.bits | low) % width:
            self.check_alignment(space, threads, access.address, width, verb)
        return [place(access)]

    def locate_chunks(self, verb: str, thread: Any, block: Any, addresses: Array, agent: Any) -> Array:
        """Checks accesses by TMA or wgmma, and returns their indices in 16-byte chunks of `shared_data`.

        Each is a row of `addresses`, ordered by a `thread` and made by an `agent` in the memory of a `block`.
        """
        thread, block, agent = (np.reshape(value, (-1, 1)) for value in (thread, block, agent))
        self.shared.check_chunks(verb, thread, block, addresses, agent)
        return (addresses + block * self.shared_size) // 16

    def _pattern(self, register: Array, threads: Array) -> Pattern:
        """Arrays never change and a pattern keeps its two alive, so their identities make a safe key."""
        if (key := (id(register), id(threads))) not in self.patterns:
            if len(self.patterns) == REMEMBERED_PATTERNS:
                del self.patterns[next(iter(self.patterns))]
            self.patterns[key] = Pattern(register, threads)
        return self.patterns[key]

    def check_alignment(self, space: str, threads: Array, address: Array, width: int, verb: str) -> None:
        if (misaligned := threads & (address % width != 0)).any():
            culprit = first(misaligned)
            raise self.m.fault(
                "misaligned access",
                culprit,
                f"it {verb} {width} bytes at {self.describe(space, int(value_of(address, culprit)))}. The "
                f"address of a {width}-byte access must be a multiple of {width}, and this one is "
                f"{value_of(address, culprit) % width} past one. Check the pointer and the row stride.",
            )

    def _global(self, access: Access) -> Place:
        region = self.regions.get(access.low >> WINDOW_BITS, NOWHERE)
        self._check_bounds("global", access, region.base, region.base + len(region.data))
        if self.m.counts and region.space == "global":
            self.m.counts.add_global(self.m, access)
        place = _in_region(region, access)
        if access.verb != "writes":  # a store is checked with its value
            for part in access.needed(self.m.op):
                self.check_global_races(place if part is access else _in_region(region, part))
        return place

    def check_global_races(self, place: Place, value: Array | None = None) -> None:
        window = place.access.low >> WINDOW_BITS
        if (region := self.regions.get(window)) and region.space == "global":
            self.checker.check(window, place.access.low - region.base, place, value)

    def _shared(self, access: Access) -> Place:
        self._check_bounds("shared", access, 0, self.shared_size)
        self.shared.check(access)
        if self.m.counts:
            self.m.counts.add_shared(self.m, access)
        return self.in_shared(access)

    def _remote(self, owner: Array, access: Access) -> Place:
        self._check_bounds("shared", access, 0, self.shared_size)
        remote.check_visit(self.m, access, owner)
        indices = access.pattern.indices(access.width) + owner * (self.shared_size // access.width)
        return Place(access, self.shared_data[access.low :].view(cell_type(access.width)), indices)

    def in_shared(self, access: Access) -> Place:
        cells = self.shared_data[access.low :].view(cell_type(access.width))
        return Place(access, cells, access.pattern.indices(access.width, self.m.blocks, self.shared_size))

    def _local(self, access: Access) -> Place:
        self._check_bounds("local", access, 0, self.local_size)
        indices = access.pattern.indices(access.width, self.m.blocks, self.m.threads * self.local_size)
        cells = self.local_data[access.low :].view(cell_type(access.width))
        return Place(access, cells, indices + self.m.thread * (self.local_size // access.width))

    def _check_bounds(self, space: str, access: Access, start: int, end: int) -> None:
        if access.low < start or access.high > end:
            address = access.address
            culprit = first(access.threads & ((address < start) | (address > end - access.width)))
            place = self.describe(space, int(value_of(address, culprit)))
            explanation = f"it {access.verb} {access.width} bytes at {place}. Check the index and its guard."
            raise self.m.fault("out of bounds", culprit, explanation)

    def describe(self, space: str, address: int) -> str:
        if space == "shared":
            return self.shared.describe(address)
        if space == "local":
            return f"byte {address} of the thread's local arrays, which hold {self.local_size} bytes"
        if region := self.regions.get(address >> WINDOW_BITS):
            return f"byte {address - region.base} of `{region.name}`, which holds {len(region.data)} bytes"
        return f"address {address:#x}, which belongs to no argument (a null or stray pointer)"
