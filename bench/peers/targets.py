"""The workloads that are compared, who else runs them, and what Covey must reach."""

from dataclasses import dataclass, field

PEERS = {
    "erlang": "Erlang/OTP",
    "erlang29": "Erlang/OTP 29",
    "caf": "CAF",
    "ucx": "UCX",
    "mpi": "Open MPI",
    "ray": "Ray",
    "monarch": "Monarch",
    "nixl": "NIXL",
    "perftest": "ib_write_bw",
    "torch": "PyTorch",
    "gloo": "gloo",
    "cast": "PyTorch's cast",
    "whole": "Covey without deltas",
}


@dataclass(frozen=True)
class Target:
    """Covey must be `factor` times as good as the floor, or without one the best peer.

    With `limit` instead, its figure must be at most that. A floor is another workload of
    `covey bench`, or a further figure of this one. Quick workloads run for several `rounds`.
    The floors `beside` it are shown, and decide nothing. With a `rival`, that peer decides alone.
    """

    workload: str
    unit: str
    peers: tuple[str, ...] = ()
    factor: float = 1
    floor: str | None = None
    limit: float | None = None
    rounds: int = 1
    beside: tuple[str, ...] = ()
    rival: str | None = None


@dataclass
class Result:
    """Each contender ("covey", a peer or a floor) has a figure, or a reason why it has none."""

    target: Target
    figures: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)


ERLANGS = ("erlang", "erlang29")
IN_PROCESS = (*ERLANGS, "caf")
PYTHONS = ("ray", "monarch")

TARGETS = [
    Target("pingpong", "ns", IN_PROCESS, 5, rounds=3),
    Target("ring", "ns", IN_PROCESS, 5, rounds=3),
    Target("counting", "ns", IN_PROCESS, 2.5),
    Target("spawntree", "ns", IN_PROCESS, 5),
    Target("idle", "B", ERLANGS, limit=320),
    Target(
        "host_pingpong",
        "ns",
        (*ERLANGS, "ucx"),
        7,
        "floor_tcp_polling",
        rounds=3,
        beside=("floor_ring",),
    ),
    Target(
        "remote_pingpong",
        "ns",
        (*ERLANGS, "ucx", "ray", "monarch"),
        1 / 1.3,
        "floor_tcp_polling",
        rounds=3,
    ),
    Target("remote_pingpong_tls", "ns", (), 1 / 1.6, "floor_tcp_polling", rounds=3),
    Target("remote_counting", "ns", (*ERLANGS, "ucx", "monarch"), 10),
    Target("mesh_call8", "ns", ("ray", "monarch"), 25),
    Target("all_to_all", "ratio", limit=10),
    Target("call_scaling", "ns", (), 1.7, "call_scaling_floor", rounds=3),
    Target("launch64", "s", ("mpi", "monarch"), 15),
    Target("allreduce", "ms", ("gloo", "mpi"), 1.5, rounds=3),
    Target("allreduce_tcp", "ms", ("gloo", "mpi"), 1, rounds=3),
    Target("allreduce_small", "ns", ("gloo", "mpi"), 1 / 2, rounds=3, rival="mpi"),
    Target("py_call", "ns", PYTHONS, 20, rival="monarch"),
    Target("py_call_async", "ns", PYTHONS, 20, rival="monarch"),
    Target("py_call_await", "ns", PYTHONS, 10, rival="monarch"),
    Target("py_mesh_call8", "ns", PYTHONS, 8, rival="monarch"),
    Target("py_launch8", "s", PYTHONS, 2.5, rival="monarch"),
    Target("py_tensor_arg", "ns", PYTHONS, 8, rival="monarch"),
    Target("sync_fsdp2", "ms", ("gloo",), 3),
    Target("sync_open", "s", limit=1),
    Target("sync_delta", "ms", ("whole",), 10),
    Target("sync_delta_bytes", "MB", ("whole",), 50),
    Target("sync_delta_element", "B", limit=2.5),
    Target("write_shm", "GB/s", ("mpi", "ucx", "ray"), 0.9, "floor_memcpy", rounds=3),
    Target("write_caller", "GB/s", ("mpi", "nixl"), 1.5, "floor_process_vm_writev", rounds=3),
    Target("write_small", "ns", ("mpi",), 1 / 2),
    Target("write_tcp", "GB/s", ("ucx", "monarch", "nixl"), 1.15, "floor_tcp_stream", rounds=3),
    Target("write_tcp_tls", "GB/s", (), 0.85, "floor_tls_streams", rounds=3),
    Target("write_verbs", "GB/s", ("perftest",), 0.95),
    Target("gpu_write", "GB/s", (), 0.95, "gpu_write_floor"),
    Target("gpu_pages", "us", limit=80),
    Target("gpu_model", "ms", ("torch",), limit=0.8),
    Target("gpu_delta", "ms", ("torch",), 3),
    Target("gpu_cast", "ms", ("cast",), 1 / 1.3),
    Target("gpu_host", "GB/s", (), 0.9, "gpu_host_floor"),
]
