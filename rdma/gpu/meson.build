# For this folder and others: `nvcc` (maybe not found), `nvcc_args` (architectures and warnings),
# and `cuda_root`, the toolkit's folder.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
nvcc_args = []
cuda_root = ''
if nvcc.found()
  cuda_root = import('fs').parent(import('fs').parent(nvcc.full_path()))
  gpu_architectures = get_option('gpu_architectures')
  if gpu_architectures.length() == 0
    gpu_architectures = ['80', '90']
    # Toolkits before 12.8 do not know Blackwell.
    nvcc_knows = run_command(nvcc, '--list-gpu-code', check: false).stdout().split()
    foreach blackwell : ['100', '120']
      gpu_architectures += 'sm_' + blackwell in nvcc_knows ? [blackwell] : []
    endforeach
  endif
  # The driver compiles the PTX for any GPU that has no machine code here, unless it is older than nvcc.
  nvcc_args = [
    '-O2',
    '-std=c++17',
    '-gencode=arch=compute_75,code=[compute_75,sm_@0@]'.format(',sm_'.join(gpu_architectures)),
    get_option('werror') ? ['-Werror', 'all-warnings'] : [],
  ]
endif

library_args += '-DWITH_CUDA=@0@'.format(nvcc.found().to_int())
sources += files(
  'chunk.c',
  'device.c',
  'driver.c',
  'export.c',
  'task.c',
  'memory.c',
  'order.c',
  'peer.c',
  'pointer.c',
  'queue.c',
  'slot.c',
  'stream.c',
  'sweep.c',
  'vmm.c',
)

if nvcc.found()
  # The commands that make a fatbin of a .cu file, and a C array of that.
  nvcc_fatbin = [nvcc, nvcc_args, '-fatbin', '@INPUT@', '-o', '@OUTPUT@']
  embed_as = [
    find_program('bin2c', dirs: cuda_root / 'bin'),
    ['--const', '--type', 'longlong', '--padd', '0', '--name'],
  ]
  sources += custom_target(
    input: custom_target(
      input: 'kernels.cu',
      output: 'kernels.fatbin',
      depend_files: ['cast_element.h', 'kernels.h', 'reduce_element.h', 'sweep_kernels.cuh', 'sweep_values.cuh', 'walk.h'],
      command: [nvcc_fatbin, '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'include'],
    ),
    output: 'kernel_image.c',
    command: [embed_as, 'kernel_image', '@INPUT@'],
    capture: true,
  )
endif
