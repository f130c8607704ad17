"""PyTorch on gpu_delta: compare, nonzero and gather, of 2 G bf16 weights with 1.5% changed.

The weights are one tensor, which suits it best. Unlike Covey, it leaves the changes on the GPU, and
neither updates the old copy nor takes a digest.
"""

from timing import require_isolation, times_each

require_isolation()

import torch  # noqa: E402

WEIGHTS = 1 << 31
PARTS = 128


def main() -> None:
    old = torch.randn(WEIGHTS, dtype=torch.bfloat16, device="cuda").view(torch.int16)
    new = old.clone()
    for part in new.chunk(PARTS):
        part += torch.rand(len(part), device="cuda") < 0.015

    def step() -> None:
        changed = (new != old).nonzero().squeeze(1)
        new[changed]
        torch.cuda.synchronize()

    print(*(ns / 1e6 for ns in times_each(5, step)), sep="\n")


if __name__ == "__main__":
    main()
