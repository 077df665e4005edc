"""What runs in a worker process, and the channel that both sides use.

A worker gets this module by value, so that it starts without importing Timelane. It may therefore
import nothing from the package.
"""

import contextlib
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from array import array
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from types import CodeType
from typing import Any

import cloudpickle

BLOCK_BYTES = 2 << 20
"""The shared memory of one worker. A larger array goes through it piece by piece."""
LARGE_BYTES = 32 << 10
"""Smaller arrays go through the pipe, with the pickle."""

VALUE, END, ERROR = range(3)
"""The kinds of reply."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a class of `__main__` by value only until the other side has it. Each copy would
    cost a millisecond, and replace the methods of the class that it arrives at.
    """

    def __init__(self, file: io.BytesIO, shared: set[type], keep: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=5, buffer_callback=keep)
        self.classes: list[type] = []
        self._shared = shared
        self._array_type = getattr(sys.modules.get("numpy"), "ndarray", None)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _is_in_main(obj):
            if obj in self._shared:
                return NotImplemented
            self.classes.append(obj)
        elif type(obj) is CodeType:  # cloudpickle would drop the file's name from tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        elif type(obj) is self._array_type and not obj.flags.c_contiguous:
            return obj.copy().__reduce_ex__(5)  # NumPy would put a view's elements in the pickle.
        return super().reducer_override(obj)


def _is_in_main(cls: type) -> bool:
    return cls.__module__ == "__main__" and vars(sys.modules["__main__"]).get(cls.__name__) is cls


class Parcel:
    """A value that is ready to send: its pickle, and the memory of its large arrays."""

    def __init__(self, value: Any, shared: set[type]) -> None:
        buffers: list[memoryview] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= LARGE_BYTES:
                buffers.append(raw)
            return raw.nbytes < LARGE_BYTES

        file = io.BytesIO()
        pickler = _Pickler(file, shared, keep_in_pickle)
        pickler.dump((value, pickler.classes))  # That list is full by the time its turn comes.
        # After the pickle, where unpickling does not look, come the arrays' sizes and their count.
        file.write(array("q", [*map(len, buffers), len(buffers)]))
        self.message, self.buffers, self.classes = file.getvalue(), buffers, pickler.classes


class Channel:
    """One end of a pipe and a block of shared memory. Only one side sends at a time."""

    def __init__(self, connection: Connection, block: SharedMemory) -> None:
        self.shared: set[type] = set()
        """The classes that both sides have in `__main__`."""
        self._connection, self._block = connection, block

    def send(self, parcel: Parcel) -> None:
        connection, block = self._connection, self._block.buf
        assert block is not None
        message = parcel.message
        if not parcel.buffers:
            connection.send_bytes(message)
        for pieces in _loads(parcel.buffers):
            for piece, place in pieces:
                block[place] = piece
            connection.send_bytes(message)
            connection.recv_bytes()  # The other side has taken this load.
            message = b""
        self.shared.update(parcel.classes)

    def receive(self) -> Callable[[], tuple[Any, list[type]]]:
        """Take in a whole parcel, and give what unpickles its value and the classes new in it."""
        connection, block = self._connection, self._block.buf
        assert block is not None
        message = connection.recv_bytes()
        (count,) = array("q", message[-8:])
        sizes = array("q", message[-8 * (count + 1) : -8])
        buffers = [memoryview(bytearray(size)) for size in sizes]
        for number, pieces in enumerate(_loads(buffers)):
            if number:
                connection.recv_bytes()
            for piece, place in pieces:
                piece[:] = block[place]
            connection.send_bytes(b"")
        return lambda: pickle.loads(message, buffers=buffers)


def _loads(buffers: list[memoryview]) -> list[list[tuple[memoryview, slice]]]:
    """The pieces of `buffers` that fill the block each time, with their places in it."""
    loads: list[list[tuple[memoryview, slice]]] = []
    used = BLOCK_BYTES
    for rest in buffers:
        while rest.nbytes:
            if used == BLOCK_BYTES:
                loads.append([])
                used = 0
            piece, rest = rest[: BLOCK_BYTES - used], rest[BLOCK_BYTES - used :]
            loads[-1].append((piece, slice(used, used + piece.nbytes)))
            used += piece.nbytes
    return loads


def fill_standard_descriptors() -> None:
    """A pipe or a block would take the number of one that is closed, and get what is printed."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


def serve(connection: Connection, lifeline: Connection, expands: bool) -> None:
    """Get the block, then the function, then its arguments for each item, until the pipe closes."""
    fill_standard_descriptors()
    _follow_parent(connection, lifeline)
    with contextlib.suppress(EOFError, OSError):
        connection.send_bytes(b"")
        channel = Channel(connection, SharedMemory(connection.recv_bytes().decode()))
        connection.send_bytes(b"")
        function = None
        while True:
            unpickle = channel.receive()
            try:
                value = _adopt(channel, *unpickle())
                if function is None:
                    function = value
                    _reply(channel, END, None)
                elif expands:
                    for each in function(*value):
                        _reply(channel, VALUE, each)
                    _reply(channel, END, None)
                else:
                    _reply(channel, VALUE, function(*value))
            except BaseException as error:
                _report(channel, error)
            unpickle = value = each = None  # type: ignore[assignment]


def _adopt(channel: Channel, value: Any, classes: list[type]) -> Any:
    for each in classes:
        setattr(sys.modules["__main__"], each.__name__, each)
    channel.shared.update(classes)
    return value


def _reply(channel: Channel, kind: int, value: Any) -> None:
    if sys.stdout is not None:
        sys.stdout.flush()  # The worker may be killed once it has replied.
    channel.send(Parcel((kind, value), channel.shared))


def _report(channel: Channel, error: BaseException) -> None:
    """The text goes first, for the sake of an error that does not survive pickling."""
    below_serve = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_serve))
    _reply(channel, ERROR, text.rstrip())
    try:
        parcel = Parcel(error, channel.shared)
    except Exception:
        parcel = Parcel(None, channel.shared)
    channel.send(parcel)


def _follow_parent(connection: Connection, lifeline: Connection) -> None:
    """Leave Ctrl-C to the parent, and end when it does, however that comes about."""
    multiprocessing.current_process().daemon = False  # So that the function may start processes.
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        # In a session of its own, it gets no signals from the terminal, and one kill reaches all
        # that it starts. Those must not keep the pipe open, or its own death would go unseen.
        os.setsid()
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    if sys.platform == "linux":
        import fcntl

        # Here SIGIO kills, which works even while the function holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
