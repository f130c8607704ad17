"""torch.multiprocessing on gpu_model: 28 layers of 11 bf16 tensors, into another process."""

from typing import Any

from timing import require_isolation, times_each

require_isolation()

import torch  # noqa: E402
import torch.multiprocessing  # noqa: E402

LAYER = [1024, 1024, 128, 128] + [k << 20 for k in (2, 1, 1, 2, 3, 3, 3)]


def write_on_request(requests: Any, replies: Any) -> None:
    targets = requests.get()
    sources = [torch.ones_like(target) for target in targets]
    while requests.get():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        torch.cuda.synchronize()
        replies.put(None)


def main() -> None:
    tensors = [torch.zeros(size, dtype=torch.bfloat16, device="cuda") for size in LAYER * 28]
    context = torch.multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), context.Queue()
    writer = context.Process(target=write_on_request, args=(requests, replies))
    writer.start()
    requests.put(tensors)

    def step() -> None:
        requests.put(True)
        replies.get()

    print(*(ns / 1e6 for ns in times_each(10, step)), sep="\n")
    requests.put(False)
    writer.join()


if __name__ == "__main__":
    main()
