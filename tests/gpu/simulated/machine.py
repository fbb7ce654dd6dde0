"""The simulated GPU itself: memory, streams, events and graphs."""

import itertools
import time
from collections import Counter

import numpy as np

# As a float of any width, these bytes are NaN.
POISON = 0xFF


class Fault(AssertionError):
    """A misuse that a real GPU would punish with a crash or with wrong numbers."""


class Memory:
    """One allocation. `filled` is how many bytes its latest writer wrote, and `by_engine` whether that was a launch."""

    def __init__(self, size):
        self.bytes = np.full(size, POISON, np.uint8)
        self.filled = 0
        self.by_engine = False


class Stream:
    """Work that has been queued and not done. While a graph is captured, work goes into `capture` instead."""

    def __init__(self):
        self.queue = []
        self.capture = None


class Event:
    """`time` is None until the stream reaches the event."""

    time = None


class Gpu:
    """Tests set the first attributes to plant a failure, and read `counts` to see what was done."""

    def __init__(self):
        self.present = True
        self.name = "Simulated GPU"
        self.capability = (8, 0)
        self.driver_version = 13000
        self.refused = set()  # The names of the calls that report a failure.
        self.distort = lambda output: output  # What becomes of each computed output.
        self.counts = Counter()
        self.faults = []
        self.live = {}
        self._handles = itertools.count(1 << 20, 1 << 20)
        self._freed = []  # Stale pointers must find poison, and not memory that Python has reused.

    def require(self, condition, fault):
        """Faults are also recorded, as the code under test may catch them."""
        if not condition:
            self.faults.append(fault)
            raise Fault(fault)

    def create(self, kind, resource):
        """Returns the new handle. No handle is used twice, and no device address is valid on the host."""
        handle = resource.bytes.ctypes.data if kind == "pinned memory" else next(self._handles)
        self.live[handle] = (kind, resource)
        return handle

    def get(self, kind, handle):
        found, resource = self.live.get(int(handle), (None, None))
        self.require(found == kind, f"this {kind} was freed, or never made")
        return resource

    def destroy(self, kind, handle):
        resource = self.get(kind, handle)
        del self.live[int(handle)]
        self._freed.append(resource)
        if isinstance(resource, Memory):
            resource.bytes[:] = POISON
        if isinstance(resource, Stream):
            self.require(not resource.queue, "a stream was destroyed before it was synchronised")

    def memory(self, kind, address, size):
        memory = self.get(kind, address)
        self.require(size <= len(memory.bytes), f"this {kind} is too short: {len(memory.bytes)} bytes for {size}")
        return memory

    def submit(self, stream, start):
        """`start` is called as the work enters the queue, and returns the call that does it."""
        stream = self.get("stream", stream)
        if stream.capture is None:
            stream.queue.append(start())
        else:
            stream.capture.append(start)

    def synchronize(self, stream):
        stream = self.get("stream", stream)
        self.require(stream.capture is None, "a stream was synchronised during a capture")
        queue, stream.queue = stream.queue, []
        for work in queue:
            work()

    def upload(self, device, host, size, stream):
        def start():
            given = self.memory("pinned memory", host, size).bytes[:size].copy()

            def work():
                source = self.memory("pinned memory", host, size).bytes[:size]
                self.require(np.array_equal(source, given), "an upload's source was changed before a synchronise")
                target = self.memory("device memory", device, size)
                target.bytes[:size] = source
                target.filled = size
                target.by_engine = False

            return work

        self.submit(stream, start)

    def download(self, host, device, size, stream):
        def work():
            source = self.memory("device memory", device, size)
            fits = size == source.filled if source.by_engine else size <= source.filled
            self.require(fits, f"{size} bytes were read where {source.filled} were written: a wrong type or shape")
            self.memory("pinned memory", host, size).bytes[:size] = source.bytes[:size]

        def start():
            self.memory("pinned memory", host, size).bytes[:size] = POISON  # For whoever reads before a synchronise.
            return work

        self.submit(stream, start)

    def record(self, event, stream):
        def work():
            self.get("event", event).time = time.perf_counter()

        def start():
            self.get("event", event).time = None
            return work

        self.submit(stream, start)

    def elapsed(self, first, second):
        start, end = (self.get("event", event).time for event in (first, second))
        self.require(start and end, "an event was read before a synchronise")
        return 1e3 * (end - start)
