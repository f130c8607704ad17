"""The engine in each of vLLM's workers: a subscriber whose blocks are the model's own memory.

An update runs inside vLLM's own reload. start_reload() turns every repacked parameter back into
the form of a checkpoint, and finish_reload() repacks it again. Covey writes only between the two.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from .._errors import Error, Status
from .._hub import Hub
from .._invitation import Invitation, join_hub
from .._plugins import own_address
from .._recorder import torch_form
from .._state import Shard
from .._weights import Subscriber
from . import VLLM

with VLLM.importing():
    from vllm.distributed.weight_transfer.base import (
        ParamMeta,
        WeightTransferEngine,
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_executor.model_loader.reload import (
        check_plannable,
        finish_reload,
        plan_loads,
        start_reload,
    )
    from vllm.model_executor.model_loader.reload.direct import loadable_tensors, mark_loaded
    from vllm.platforms import current_platform
    from vllm.utils.network_utils import get_ip


# The scales of a quantised KV cache, which checkpoints need not have.
_HAVE_DEFAULTS = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")


@dataclasses.dataclass
class InitInfo(WeightTransferInitInfo):
    hub: Invitation
    run: str  # tells a trainer from its successor at the same address
    timeout: float
    delta: bool | None = None
    verify: bool = False


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    version: int  # 0 abandons the update


def _addresses(model: Any) -> list[int]:
    return [tensor.data_ptr() for _, tensor in loadable_tensors(model)]


def _is_padded(model: Any, name: str) -> bool:
    """Whether the parameter may be larger than what a checkpoint has for it."""
    is_vocabulary = isinstance(model.get_submodule(name.rpartition(".")[0]), VocabParallelEmbedding)
    return is_vocabulary or getattr(model.get_parameter(name), "fill_on_reload", False)


class _Layout:
    """Where each published tensor goes, from vLLM's recording of the model's own loader."""

    def __init__(self, model: Any, hub: Hub, timeout: float) -> None:
        catalog = hub.catalog(timeout=timeout)
        forms = {name: torch_form(name, info) for name, info in catalog.items()}
        plan = plan_loads(model, [ParamMeta(n, kind, shape) for n, (shape, kind) in forms.items()])
        self.addresses = _addresses(model)
        self.blocks: dict[str, Any] = {}
        self.written: Counter[str] = Counter()  # the bytes of each parameter that `blocks` fill
        self.staged: dict[str, Any] = {}  # whole tensors, with which the loader does more than copy
        for name, (shape, kind) in forms.items():
            places = plan.get_dest(name)
            if places is None or any(view.dim() != len(box) for box, view in places):
                self.blocks[name] = self.staged[name] = torch.empty(shape, dtype=kind, device="cpu")
            elif places:
                self.blocks[name] = [
                    Shard(view, shape, [s for s, _ in box]) for box, view in places
                ]
                for write, (_, view) in zip(plan.entries[name].writes, places, strict=True):
                    self.written[f"{write.module}.{write.tensor}".lstrip(".")] += view.nbytes

    def load(self, model: Any) -> Iterable[str]:
        """Finishes what has arrived. Gives the parameters that the loader has filled itself."""
        for name in self.written:
            mark_loaded(model, name)
        # Copies, since a loader may change its input, which the next delta builds on.
        staged = ((name, tensor.clone()) for name, tensor in self.staged.items())
        loaded = model.load_weights(staged) if self.staged else ()
        return dict(model.named_parameters()) if loaded is None else loaded

    def check_complete(self, model: Any, loaded: Iterable[str]) -> None:
        """vLLM compares an update with its first load, so after dummy weights it cannot."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        filled = {id(parameters.get(name)) for name in loaded}
        for name in self.written.keys() & parameters.keys():
            if _is_padded(model, name) or self.written[name] >= parameters[name].nbytes:
                filled.add(id(parameters[name]))
        missing = sorted(
            name
            for name in model._ckpt_param_names & parameters.keys()
            if parameters[name].numel()
            and id(parameters[name]) not in filled
            and not name.endswith(_HAVE_DEFAULTS)
        )
        if missing:
            raise Error(
                Status.NOT_FOUND,
                f"the trainer lacks all or part of {len(missing)} of vLLM's parameters, which "
                f"would keep their dummy values: {missing[:8]}",
            )


class CoveyEngine(WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    _joined: tuple[InitInfo, Hub] | None = None
    _subscribed: tuple[_Layout, Subscriber] | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """The trainer calls this before every update, since this may be a restarted server."""
        if self._joined and self._joined[0] == init_info:
            return
        try:
            check_plannable(self.model)
        except RuntimeError as cause:
            raise Error(
                Status.NOT_IMPLEMENTED,
                "vLLM cannot reload this model in place, as with online quantisation, LoRA, "
                f"offloading or EPLB, so it needs another backend than 'covey': {cause}",
            ) from cause
        if self.model_config.is_moe and type(current_platform).__module__ == "vllm.platforms.cpu":
            raise Error(
                Status.NOT_IMPLEMENTED, "vLLM's CPU build does not repack experts after a reload"
            )
        self.shutdown()
        self._joined = init_info, join_hub(init_info.hub, own_address(get_ip()))

    def _trainer(self) -> tuple[InitInfo, Hub]:
        if not self._joined:
            raise Error(Status.INVALID, "no trainer has called init_weight_transfer_engine")
        return self._joined

    def start_weight_update(self) -> None:
        self._trainer()
        start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        info, hub = self._trainer()
        if not update_info.version:
            raise Error(Status.CANCELLED, "the trainer has abandoned an update that was left open")
        try:
            if self._subscribed and self._subscribed[0].addresses != _addresses(self.model):
                self._unsubscribe()  # repacking has given a parameter other memory
            if not self._subscribed:
                layout = _Layout(self.model, hub, info.timeout)
                self._subscribed = layout, hub.subscriber(layout.blocks.copy, delta=info.delta)
            layout, subscriber = self._subscribed
            # start_reload() has cleared or unpacked parameters, so all must be written again. An
            # update to the version that the subscriber already has would write nothing.
            subscriber.update(
                max(update_info.version, subscriber.version + 1), timeout=info.timeout
            )
            if info.verify:
                subscriber.verify(timeout=info.timeout)
            loaded = layout.load(self.model)
            if self.vllm_config.load_config.load_format == "dummy":
                layout.check_complete(self.model, loaded)
        except BaseException:
            self._unsubscribe()
            raise

    def finish_weight_update(self) -> None:
        # Sleep gives the weights' memory back to the GPU, which a registration would prevent.
        if self.model_config.enable_sleep_mode:
            self._unsubscribe()
        finish_reload(self.model, self.model_config, self.device)

    def _unsubscribe(self) -> None:
        subscribed, self._subscribed = self._subscribed, None
        if subscribed:
            subscribed[1].close()

    def shutdown(self) -> None:
        joined, self._joined, self._subscribed = self._joined, None, None
        if joined:
            joined[1].close()


VLLM.check(CoveyEngine)
