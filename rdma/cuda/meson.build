# For this folder and others: `nvcc` (maybe not found), `nvcc_args` (architectures and warnings),
# and `cuda_root`, the toolkit's folder.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
nvcc_args = []
cuda_root = ''
if nvcc.found()
  cuda_root = import('fs').parent(import('fs').parent(nvcc.full_path()))
  # Machine code for the A100 and the H100; the driver compiles the PTX for every other GPU.
  nvcc_args = [
    '-O2',
    '-std=c++17',
    '-gencode=arch=compute_75,code=[compute_75,sm_80,sm_90]',
    get_option('werror') ? ['-Werror', 'all-warnings'] : [],
  ]
endif
