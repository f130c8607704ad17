cuda_test_sources = files('gpu.c', 'test_layer.c', 'test_queue.c')
cuda_header_args = []

if nvcc.found()
  cuda_header_args = ['-isystem', cuda_root / 'include']
  subdir('standin')
  cuda_test_sources += files('abi.c')
  cuda_test_sources += custom_target(
    input: custom_target(
      input: 'kernels.cu',
      output: 'test_kernels.fatbin',
      depend_files: 'kernels.h',
      command: nvcc_fatbin,
    ),
    output: 'test_kernel_image.c',
    command: [embed_as, 'test_kernel_image', '@INPUT@'],
    capture: true,
  )
endif

test_cuda = executable(
  'test-cuda',
  cuda_test_sources,
  c_args: cuda_header_args,
  dependencies: [test_support_dep, covey_internal_dep],
)
test('cuda', test_cuda, suite: 'gpu', timeout: 600)
if nvcc.found()
  test('cuda-standin', test_cuda, env: [cuda_standin_path], depends: cuda_standin, timeout: 300)
endif
