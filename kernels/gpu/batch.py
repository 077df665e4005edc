"""One submission to the GPU: the dispatches of many launches, and what the host then reads."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...errors import OutOfMemory
from ...queues.memory.pool import size_class
from ...scheduler.ir.program import Array
from ...support.internals.wgpu_native import READ_WITHOUT_SUBMITTING
from .adapters import Gpu
from .heap import ALIGNMENT, GpuMemory
from .launch_table import GRID_WIDTH, TABLE_BYTES, Fault, Header, Row
from .segments import Dispatch, Segment, Sized
from .uploads import resident

MAX_LAUNCHES, MAX_DISPATCHES, MAX_WORK, MAX_READ_BYTES = 256, 2048, 1 << 38, 128 << 20
"""A batch takes no more once it has any of these, as it cannot be stopped or overtaken."""
MAX_BIND_GROUPS = 1024
_FAULT_BYTES = 4 * Fault.WORDS
_CHUNK_SHIFT = 40
"""A binding's *key* is its chunk's number shifted so, plus where its window begins."""


class Member(Protocol):
    """What a batch tells each command in it."""

    error: BaseException | None
    received: list[Array]

    def note_fault(self, check: int, index: int, size: int) -> None: ...


class Run(NamedTuple):
    """A segment, for one launch."""

    segment: Segment
    sized: Sized
    places: Sequence[tuple[GpuMemory, int]]
    """Those of its bases."""


class Buffers:
    """What one queue's batches use in turn."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.counts = gpu, Counter[str]()
        """Of submissions, dispatches and read-backs."""
        self.faults = self._table = self.table_group = None
        self.spares: list[Any] = []
        """For reading back."""
        self.slot_group = functools.lru_cache(MAX_BIND_GROUPS)(self._slot_group)

    def _bind(self, layout: Any, resources: Sequence[Any]) -> Any:
        entries = [{"binding": n, "resource": each} for n, each in enumerate(resources)]
        return self.gpu.device.create_bind_group(layout=layout, entries=entries)

    def _slot_group(self, keys: tuple[int, ...]) -> Any:
        resources = []
        for key in keys:
            number, start = divmod(key, 1 << _CHUNK_SHIFT)
            buffer = self.gpu.heap.chunks[number].buffer
            size = min(buffer.size - start, self.gpu.max_binding_bytes & -4)
            resources.append({"buffer": buffer, "offset": start, "size": size})
        return self._bind(self.gpu.slot_layout(len(keys)), resources)

    def write_tables(self, tables: bytearray) -> None:
        device, nbytes = self.gpu.device, len(tables) + TABLE_BYTES
        if self.faults is None:
            size = MAX_LAUNCHES * _FAULT_BYTES
            self.faults = device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        if self._table is None or self._table.size < nbytes:
            table = device.create_buffer(size=2 * nbytes, usage="UNIFORM|COPY_DST")
            window = {"buffer": table, "offset": 0, "size": TABLE_BYTES}
            self.table_group = self._bind(self.gpu.table_layout, [window, self.faults])
            self._table = table
        device.queue.write_buffer(self._table, 0, tables)

    def for_reading(self, nbytes: int) -> Any:
        if self.spares and (spare := self.spares.pop()).size >= nbytes:
            return spare
        return self.gpu.device.create_buffer(size=size_class(nbytes), usage="MAP_READ|COPY_DST")


class Batch:
    """It is filled in *rounds*. Runs of one segment in one round share their dispatches."""

    def __init__(self, buffers: Buffers) -> None:
        self.gpu, self._buffers = buffers.gpu, buffers
        self._launches: dict[Member, int] = {}
        self._round: dict[Segment, list[tuple[Member, Run]]] = defaultdict(list)
        self._dispatches: list[tuple[Any, tuple[int, ...], int, int]] = []
        self._tables = bytearray()
        self._reads: list[tuple[Member, GpuMemory, int, int]] = []
        self._work = self._read_bytes = self._rounds = 0

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def has_room_for(self, member: Member) -> bool:
        return (
            (member in self._launches or len(self._launches) < MAX_LAUNCHES)
            and max(len(self._dispatches), self._rounds) < MAX_DISPATCHES
            and self._work < MAX_WORK
        )

    @property
    def can_read_more(self) -> bool:
        return self._read_bytes < MAX_READ_BYTES

    def run(self, member: Member, run: Run) -> None:
        for memory, _ in run.places:
            resident(self.gpu, memory)
        self._launches.setdefault(member, len(self._launches))
        self._round[run.segment].append((member, run))
        self._work += run.sized.work

    def read(self, member: Member, memory: GpuMemory, offset: int, nbytes: int) -> None:
        """`member` receives these bytes, as all of the batch's dispatches leave them."""
        resident(self.gpu, memory)
        self._reads.append((member, memory, offset, nbytes))
        self._read_bytes += _padded(nbytes)

    def end_round(self) -> None:
        for segment, runs in self._round.items():
            if segment.dispatches:
                self._add_segment(segment, *zip(*runs, strict=True))
        self._round.clear()
        self._rounds += 1

    def _add_segment(self, segment: Segment, members: Sequence[Any], runs: Sequence[Any]) -> None:
        words = np.stack([run.sized.words for run in runs])
        items = np.stack([run.sized.items for run in runs])
        # The last place is the one that weights, with their base of -1, find.
        places = np.array(
            [[*((m.chunk.number, m.offset + at) for m, at in run.places), (0, 0)] for run in runs]
        )[:, segment.base_numbers]
        chunks = places[..., 0] + segment.weight_chunks
        offsets = places[..., 1] + words[:, segment.address_words]
        windows = (offsets & -ALIGNMENT) * (chunks & 1)
        words[:, segment.address_words] = (offsets - windows) >> 2
        keys = (chunks << _CHUNK_SHIFT) + windows
        faults = [self._launches[member] * Fault.WORDS for member in members]
        words[:, [each.words.start + Row.FAULT for each in segment.dispatches]] = np.c_[faults]
        are_alike, table, listed = (keys == keys[0]).all(), words.astype(np.uint32), keys.tolist()
        everyone = list(range(len(runs)))
        for dispatch in segment.dispatches:
            groups = {tuple(listed[0][dispatch.operands]): everyone}
            if not are_alike:
                groups = defaultdict(list)
                for number in everyone:
                    groups[tuple(listed[number][dispatch.operands])].append(number)
            most = (TABLE_BYTES // 4 - Header.WORDS) // dispatch.kernel.row_words - 1
            for own_keys, numbers in groups.items():
                for first in range(0, len(numbers), most):
                    some = numbers[first : first + most]
                    try:
                        self._add(dispatch, own_keys, table[some, dispatch.words], items, some)
                    except OutOfMemory as error:
                        for number in some:
                            members[number].error = error

    def _add(
        self, dispatch: Dispatch, keys: tuple[int, ...], rows: Array, items: Array, some: list[int]
    ) -> None:
        kernel, plan = dispatch.kernel, dispatch.kernel.code.plan
        bound, slots = _assign_slots(keys, kernel.code.fixed, kernel.code.slot_count)
        for phase, column in enumerate(dispatch.phases):
            counts = items[some, column]
            ends = counts.cumsum()
            if total := int(ends[-1]):
                rows[:, Row.FIRST_ITEM] = ends - counts
                workgroups = math.ceil(total / (plan.shared_rows or 1)) * plan.column_tiles
                header = [len(some), workgroups, total, phase, dispatch.first_check, *slots]
                self._dispatches.append((kernel.pipeline, bound, len(self._tables), workgroups))
                self._tables += np.array(header, np.uint32).tobytes() + rows.tobytes()
                self._tables += bytes(-len(self._tables) % ALIGNMENT)

    def submit(self) -> None:
        device, buffers = self.gpu.device, self._buffers
        fault_bytes = len(self._launches) * _FAULT_BYTES if self._dispatches else 0
        self._results = buffers.for_reading(max(self._read_bytes + fault_bytes, 8))
        encoder, at = device.create_command_encoder(), 0
        if self._dispatches:
            buffers.write_tables(self._tables)
            encoder.clear_buffer(buffers.faults)
            self._encode_dispatches(encoder.begin_compute_pass())
            encoder.copy_buffer_to_buffer(
                buffers.faults, 0, self._results, self._read_bytes, fault_bytes
            )
        for _, memory, offset, nbytes in self._reads:
            assert memory.chunk is not None
            if size := nbytes + -nbytes % 4:
                source = memory.chunk.buffer, memory.offset + offset
                encoder.copy_buffer_to_buffer(*source, self._results, at, size)
            at += _padded(nbytes)
        device.queue.submit([encoder.finish()])
        self._mapping = self._results.map_async(READ_WITHOUT_SUBMITTING)
        buffers.counts.update(
            submissions=1, dispatches=len(self._dispatches), read_backs=bool(self._reads)
        )

    def _encode_dispatches(self, encoder: Any) -> None:
        buffers, last_keys = self._buffers, None
        for pipeline, keys, table, workgroups in self._dispatches:
            encoder.set_pipeline(pipeline)
            if keys != last_keys:
                encoder.set_bind_group(0, buffers.slot_group(last_keys := keys))
            encoder.set_bind_group(1, buffers.table_group, [table])
            encoder.dispatch_workgroups(
                min(workgroups, GRID_WIDTH), math.ceil(workgroups / GRID_WIDTH)
            )
        encoder.end()

    def collect(self) -> None:
        """Sleep until the GPU has finished, and tell the members what it has left for them."""
        self._mapping.sync_wait()
        results, at = np.frombuffer(self._results.read_mapped(copy=False), np.uint8), 0
        for member, _, _, nbytes in self._reads:
            member.received.append(results[at : at + nbytes].copy())
            at += _padded(nbytes)
        count = len(self._launches) if self._dispatches else 0
        faults = results[at : at + count * _FAULT_BYTES].view(np.int32).reshape(-1, Fault.WORDS)
        for member, fault in zip(self._launches, faults.tolist(), strict=False):
            if fault[Fault.CLAIMED]:
                index = fault[Fault.INDEX_HIGH] << 32 | fault[Fault.INDEX_LOW] % 2**32
                member.note_fault(fault[Fault.CHECK] - 1, index, fault[Fault.SIZE])
        del results, faults
        self._results.unmap()
        if self._results.size <= MAX_READ_BYTES:
            self._buffers.spares.append(self._results)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 8


def _assign_slots(
    keys: tuple[int, ...], fixed: Sequence[int], count: int
) -> tuple[tuple[int, ...], Sequence[int]]:
    """The key in each slot, and the slot of each binding that has none of its own."""
    if len(fixed) == len(keys):
        return keys, fixed
    shared = list({key: None for number, key in enumerate(keys) if number not in fixed})
    bound = [*(keys[number] for number in fixed), *shared]
    if len(bound) > count:
        raise OutOfMemory(
            f"a kernel's tensors lie in {len(bound)} buffers, but this adapter binds only {count}"
        )
    slots = [0 if n in fixed else len(fixed) + shared.index(key) for n, key in enumerate(keys)]
    return (*bound, *bound[-1:] * (count - len(bound))), slots
