"""A weight-transfer backend for vLLM, named "covey". See docs/frameworks.md."""

import logging
from typing import TYPE_CHECKING

from .._errors import Error
from .._plugins import Framework

VLLM = Framework("vllm", tested="0.36.0")

__all__ = ["CoveyTrainerInitInfo", "register"]

_registered = False


def register() -> None:
    """vLLM calls this in each of its processes, whether or not they will use Covey."""
    global _registered
    if _registered:
        return
    _registered = True
    try:
        with VLLM.importing():
            from vllm.distributed.weight_transfer.factory import (
                WeightTransferEngineFactory,
                WeightTransferTrainerFactory,
            )
    except Error as error:
        logging.getLogger(__name__).warning("the backend 'covey' is unavailable: %s", error)
        return
    WeightTransferEngineFactory.register_engine("covey", f"{__name__}._worker", "CoveyEngine")
    WeightTransferTrainerFactory.register_engine("covey", f"{__name__}._trainer", "CoveyTrainer")


if TYPE_CHECKING:
    from ._trainer import CoveyTrainerInitInfo
else:

    def __getattr__(name: str) -> object:
        if name != "CoveyTrainerInitInfo":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._trainer import CoveyTrainerInitInfo

        register()  # vLLM loads no plug-ins in a trainer
        return CoveyTrainerInitInfo
