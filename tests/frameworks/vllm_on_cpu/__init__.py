"""vLLM's CUDA wheel has the Python code of its CPU platform, but none of its kernels.

This plug-in puts plain PyTorch in their place. Loaders, parallel layouts, reloads and the
weight-transfer API are vLLM's own.
"""


def platform():
    return "vllm_on_cpu.device.PlainCpu"


def install():
    import torch
    from vllm import _cpu_ops
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts

    from . import kernels

    for name in kernels.__all__:
        assert hasattr(_cpu_ops, name), name
        setattr(_cpu_ops, name, getattr(kernels, name))
    experts.convert_to_unquantized_kernel_format = kernels.repack_experts
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
