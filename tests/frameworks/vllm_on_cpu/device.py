from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def get_cpu_architecture(cls):
        """For an unknown one, vLLM chooses the paths that need neither Triton nor oneDNN."""
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
