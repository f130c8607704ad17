"""NIXL, on its UCX backend: a prepared write into another process's own memory."""

import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from timing import BLOCK_BYTES, print_gbps, require_isolation


class Side:
    def __init__(self, name: str, fill: int, progress_thread: bool) -> None:
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=progress_thread))
        self.block = np.full(BLOCK_BYTES, fill, np.uint8)
        self.range = (self.block.ctypes.data, BLOCK_BYTES, 0)
        self.agent.register_memory([(*self.range, "")], "DRAM")


def serve(writer: "Connection[Any, Any]") -> None:
    target = Side("target", 1, progress_thread=True)
    writer.send((target.agent.get_agent_metadata(), target.range))
    writer.recv()
    writer.send(int(target.block[-1]))


def main() -> None:
    require_isolation()
    target, other_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(other_end,), daemon=True).start()
    other_end.close()
    source = Side("source", 7, progress_thread=False)
    metadata, target_range = target.recv()
    agent = source.agent
    name = agent.add_remote_agent(metadata)
    ranges = [agent.get_xfer_descs([each], "DRAM") for each in (source.range, target_range)]
    transfer = agent.initialize_xfer("WRITE", *ranges, name)

    def write() -> None:
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"

    print_gbps(write)
    target.send(None)
    assert target.recv() == 7


if __name__ == "__main__":
    main()
    os._exit(0)  # The libnl in its wheel crashes in an exit handler.
