"""The trainer's side: each rank publishes its shards, and rank 0 tells vLLM to fetch them."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from .._dtensor import Cut, held_runs
from .._errors import Error, Status
from .._future import Future
from .._hub import Hub
from .._invitation import Invitation, join_hub, start_hub
from .._plugins import own_address
from .._state import Shard
from .._weights import Publisher
from . import VLLM

with VLLM.importing():
    from vllm.distributed.weight_transfer.base import (
        ModuleSource,
        TrainerInitInfo,
        TrainerWeightTransferEngine,
    )
    from vllm.utils.network_utils import get_ip

T = TypeVar("T")


@dataclasses.dataclass
class CoveyTrainerInitInfo(TrainerInitInfo):
    """For WeightTransferTrainerFactory.trainer_init(). Only `rank` is needed."""

    backend: ClassVar[str] = "covey"

    port: int = 0  # of the hub, on rank 0's host; by default, a free one
    timeout: float = 300  # in seconds, for each step of a sync
    delta: bool | None = None  # as for Hub.publisher()
    verify: bool = False  # each worker proves its weights after each update


def _start(meta: Any, rank: int) -> list[int]:
    """Where the rank's piece of a parameter begins."""
    cuts: list[list[Cut]] = [[] for _ in meta.shape]
    place = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
    for placement, ranks, index in zip(meta.placements, meta.mesh_shape, place, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append(Cut(ranks, int(index), 1))
    runs = (held_runs([range(n)], each, False) for n, each in zip(meta.shape, cuts, strict=True))
    return [each[0].start if each else 0 for each in runs]


def _model_of(source: Any, rank: int) -> Any:
    if type(source) is ModuleSource:  # whose own iter_local() gathers what FSDP and TP both shard
        if not isinstance(module := getattr(source, "_module", None), torch.nn.Module):
            raise VLLM.unknown("a ModuleSource has no module")
        return module
    metas = {meta.name: meta for meta in source.metadata}
    is_local = source.implements_iter_local()
    copies: dict[str, Any] = {}  # since a source may reuse one buffer for all that it yields

    @torch.no_grad()
    def state_dict() -> dict[str, Any]:
        state = {}
        for name, piece in source.iter_local() if is_local else source.iter_full():
            if name not in copies:
                copies[name] = torch.empty_like(piece, memory_format=torch.contiguous_format)
            state[name], meta = copies[name].copy_(piece), metas[name]
            if is_local and meta.placements:
                state[name] = Shard(state[name], meta.shape, _start(meta, rank))
        return state

    return state_dict


class CoveyTrainer(TrainerWeightTransferEngine[CoveyTrainerInitInfo]):
    init_info_cls = CoveyTrainerInitInfo

    publisher: Publisher
    _offered: Future[None]
    _hub: Hub | None = None

    def __init__(self, info: CoveyTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info, self._version = info, 0
        self._ranks = dist.get_world_size() if dist.is_initialized() else 1
        if info.rank != (expected := dist.get_rank() if dist.is_initialized() else 0):
            raise Error(
                Status.INVALID, f"`rank` is {info.rank}, but torch.distributed's is {expected}"
            )
        # Not NCCL, whose waiting kernels would hold up the GPU while the workers read from it.
        self._group = dist.new_group(backend="gloo") if self._ranks > 1 else None

    @classmethod
    def trainer_init(
        cls, init_info: CoveyTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "CoveyTrainer":
        if source is None:
            raise Error(Status.INVALID, "give a `source`, such as ModuleSource(model)")
        self = cls(init_info, client, source)
        try:
            self._connect()
            self._together(self._invite)
        except BaseException:
            self.shutdown()
            raise
        return self

    def send_weights(self) -> None:
        """When this returns or raises, on every rank, the weights may change again."""
        self._version += 1
        try:
            if not self._hub:
                self._connect()
            self._together(self._offer)
            self._together(self._update)
        except BaseException:
            self._close()  # which ends the waits of workers that are still in the update
            raise
        self._offered.cancel()  # it would wait for servers that the client no longer drives
        with contextlib.suppress(Error):
            self._offered.wait()
        self.publisher.withdraw()

    def shutdown(self) -> None:
        self._close()
        group, self._group = self._group, None
        if group and dist.is_initialized():
            dist.destroy_process_group(group)

    def _together(self, step: Callable[[], T]) -> T:
        """Runs `step` on each rank, and gives rank 0's result. If one raises, all do."""
        if self._ranks == 1:
            return step()
        if not self._group:
            raise Error(Status.STALE, "this engine has been shut down")
        outcomes: list[Any] = [None] * self._ranks
        try:
            result = step()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            dist.all_gather_object(outcomes, (None, failure), self._group)
            raise
        dist.all_gather_object(outcomes, (result, None), self._group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise Error(Status.FAILED, f"trainer rank {rank} failed: {failure}")
        first: T = outcomes[0][0]
        return first

    def _connect(self) -> None:
        self._run = secrets.token_hex(8)
        self._invitation = self._together(self._start_hub)
        self._together(self._open_publisher)

    def _start_hub(self) -> Invitation | None:
        if not self.is_sender:
            return None
        self._hub, invitation = start_hub(own_address(get_ip()), self._info.port)
        return invitation

    def _open_publisher(self) -> None:
        assert self._invitation
        self._hub = self._hub or join_hub(self._invitation, own_address(get_ip()))
        model = _model_of(self.source, self.rank)
        self.publisher = self._hub.publisher(
            model, rank=self.rank, ranks=self._ranks, delta=self._info.delta
        )

    def _offer(self) -> None:
        """Kept, because the workers that will come for it may not have subscribed yet."""
        timeout = self._info.timeout
        self._offered = self.publisher.publish_async(self._version, keep=True, timeout=timeout)

    def _invite(self) -> None:
        if self.is_sender:
            options = {name: getattr(self._info, name) for name in ("timeout", "delta", "verify")}
            info = {"hub": self._invitation, "run": self._run, **options}
            self.client.init_weight_transfer_engine(info)

    def _start_update(self) -> None:
        """A worker refuses this while it is in an earlier update, which a failure of another worker
        or of a trainer may have left open. Only an error of its own ends that without serving it.
        """
        try:
            self.client.start_weight_update()
        except Exception:
            with contextlib.suppress(Exception):
                self.client.update_weights({"version": 0})
            self.client.start_weight_update()

    def _update(self) -> None:
        if self.is_sender:
            self._invite()
            self._start_update()
            self.client.update_weights({"version": self._version})
            self.client.finish_weight_update()

    def _close(self) -> None:
        hub, self._hub = self._hub, None
        if hub:
            hub.close()


VLLM.check(CoveyTrainer)
