"""The device behind the `tensorrt` and `cuda.bindings` stand-ins in this folder.

Work waits on its stream until something synchronises. Device addresses cannot be dereferenced, and every access
is checked against a live allocation. Time is simulated: it is never a measurement.
"""

import ctypes
import json
import os
import random
from dataclasses import dataclass, field

SCENARIO_VARIABLE = "STANDIN_GPU"
CALL_MS = 0.002


@dataclass
class Scenario:
    driver: int = 13000
    """The CUDA version that the driver supports, or 0 for no driver."""
    devices: int = 1
    model: str = "Simulated GPU"
    memory: int = 1 << 30
    engine_bytes: int = 1 << 20
    no_room: str = "Error Code 2: OutOfMemory (Requested size could not be allocated)"
    """What TensorRT logs where an engine or a context does not fit."""
    routes: str = "listed"
    """listed, empty (as on Windows) or missing (as before 11.1.0.106)."""
    knobs: list | None = None
    """The names to list, where not all of the bundled ones."""
    echoes_route: bool = True
    builder_starts: bool = True
    gpu_ms: float = 1.0
    enqueue_ms: float = 0.01
    """What `execute_async_v3` costs the host."""
    first_run_ms: float = 50.0
    noise: float = 0.002
    tick_ms: float = 0.0
    """The step in which events' times move, if any. It is 0.002048 in published traces of a B200."""
    graph_bytes: int = 0
    """The free memory that instantiating a graph needs."""
    occupancy: float = 0.5
    """The share of the GPU that one run takes, which leaves the rest to other streams."""
    inspector: str = "detailed"
    """detailed, opaque (one fused layer of which nothing is said) or junk."""
    obeys_route: bool = True
    complains_of_values: bool = True
    release: str = "11.3.0.99"
    """Or 10.3.0, which has no routes and lacks much else."""
    cache_hides: str = "nothing"
    """What a build from a timing cache that holds anything takes from the default: nothing, tactics or everything."""
    luck: float = 0.0
    """The chance that a timing goes another way, so that a layer gets another of the library's kernels."""
    seed: int = 0
    build_seconds: dict = field(default_factory=dict)
    """By optimisation level. A build moves `time.monotonic` on by that much, and does not wait."""
    cached_share: float = 1.0
    """The share of those seconds that a build takes where the timing cache holds all of its kernels."""
    build_log: str = ""
    """A file that gets a line of JSON for each build."""
    graphs: str = "work"
    """work, fail (capture does) or are empty."""
    events_work: bool = True
    reports_aliases: bool = True
    nvml: bool = True
    clock_mhz: int = 1800
    throttle_bits: int = 0
    other_processes: int = 0
    effects: dict = field(default_factory=dict)
    """By route token: time (a factor), error, nan, flip (an output's name), unwritten, fault, fail, crash, ignored
    (a descriptor), unfused, unlisted (other code, with the same listing and size) or, for RTX, uncapturable."""


class Fault(Exception):
    """An access outside any live allocation."""


class Stream:
    def __init__(self):
        self.pending = []
        self.captured = None
        self.capture_is_broken = False
        self.busy_until = 0.0


class Device:
    def reset(self, **scenario):
        self.scenario = Scenario(**scenario)
        self.current = 0
        self.host_ms = 0.0
        self.last_error = 0
        self.faulted = False
        self.free_at = 0.0
        self.random = random.Random(self.scenario.seed)
        self.device_blocks, self.host_blocks, self.handles = {}, {}, {}
        self.engine_memory = 0
        self._freed = {}
        self._next = 1 << 56
        for listener in self.listeners:
            listener()

    def __init__(self):
        self.listeners = []
        self.reset(**json.loads(os.environ.get(SCENARIO_VARIABLE, "{}")))

    @property
    def is_usable(self):
        return self.scenario.driver >= 13000 and self.scenario.devices > 0

    def leaks(self):
        counts = {
            "device blocks": len(self.device_blocks),
            "host blocks": len(self.host_blocks),
            "handles": len(self.handles),
            "engine bytes": self.engine_memory,
        }
        return {kind: count for kind, count in counts.items() if count}

    def has_room(self, size):
        return self.engine_memory + sum(map(len, self.device_blocks.values())) + size <= self.scenario.memory

    def new_address(self, size=0):
        address = self._next
        self._next += (size // 256 + 3) * 256
        return address

    def allocate(self, size):
        """Like real memory, a block may hold what its last owner left."""
        address = self.new_address(size)
        self.device_blocks[address] = self._freed.pop(size, None) or bytearray(b"\xab" * size)
        return address

    def free(self, address):
        block = self.device_blocks.pop(address)
        self._freed[len(block)] = block

    def allocate_host(self, size):
        block = ctypes.create_string_buffer(b"\xcd" * size, size)
        self.host_blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def view(self, address, size, on_host=False):
        for start, block in (self.host_blocks if on_host else self.device_blocks).items():
            if start <= address and address + size <= start + len(block):
                return memoryview(block).cast("B")[address - start : address - start + size]
        raise Fault(f"{size} bytes at {address:#x} are not {'pinned host' if on_host else 'device'} memory")

    def new_handle(self, thing):
        handle = self.new_address()
        self.handles[handle] = thing
        return handle

    def find(self, handle, kind):
        thing = self.handles.get(int(handle))
        return thing if isinstance(thing, kind) else None

    @property
    def streams(self):
        return [thing for thing in self.handles.values() if isinstance(thing, Stream)]

    def submit(self, stream, work, milliseconds=0.0):
        if stream.captured is not None:
            stream.captured.append((work, milliseconds))
            return
        jitter = 1 + self.scenario.noise * self.random.gauss(0, 1)
        start = max(stream.busy_until, self.host_ms, self.free_at if milliseconds else 0)
        stream.busy_until = start + milliseconds * jitter
        if milliseconds:
            self.free_at = start + milliseconds * jitter * self.scenario.occupancy
        stream.pending.append(work)

    def drain(self, stream, until=lambda: False):
        while stream.pending and not until():
            try:
                stream.pending.pop(0)()
            except Fault:
                self.faulted = True
        if not stream.pending:
            self.host_ms = max(self.host_ms, stream.busy_until)

    def forbid_during_capture(self):
        """Whether a capture is under way, which a call that must wait for the device then breaks."""
        capturing = [stream for stream in self.streams if stream.captured is not None]
        for stream in capturing:
            stream.capture_is_broken = True
        return bool(capturing)


DEVICE = Device()
