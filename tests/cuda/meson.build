cuda_test_sources = files(
  'gpu.c',
  'owner.c',
  'test_backend.c',
  'test_layer.c',
  'test_leaks.c',
  'test_machines.c',
  'test_program.c',
  'test_promises.c',
  'test_queue.c',
)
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

# Name, program, arguments and environment. Each runs on a GPU, and on the stand-in.
gpu_runs = [['cuda', test_cuda, ['--filter', '!(leaks|large|pretend)/*'], []]]
foreach ends : [
  ['cuda', 'gpu', 'gpu'],
  ['cuda', 'host', 'gpu'],
  ['cuda', 'gpu', 'host'],
  ['shm', 'gpu', 'gpu'],
  ['shm', 'gpu', 'caller'],
  ['shm', 'host', 'gpu'],
  ['tcp', 'gpu', 'gpu'],
  ['tcp', 'gpu', 'host'],
  ['tcp', 'caller', 'gpu'],
]
  gpu_runs += [
    [
      'conformance-' + '-'.join(ends),
      transport_suite,
      # An atomic on host memory has no GPU at either end, so `cuda` does not serve it.
      ends == ['cuda', 'gpu', 'host'] ? ['--filter', '!(atomics)/*'] : [],
      ['TEST_BACKEND=' + ends[0], 'TEST_LOCAL=' + ends[1], 'TEST_REMOTE=' + ends[2]],
    ],
  ]
endforeach

foreach run : gpu_runs
  test(run[0], run[1], args: [run[2], '--jobs=3'], env: run[3], suite: 'gpu', timeout: 600)
  if nvcc.found()
    quick = run[0] in ['cuda', 'conformance-cuda-gpu-gpu', 'conformance-tcp-gpu-gpu']
    test(
      'standin-' + run[0],
      run[1],
      args: run[2],
      env: run[3] + [cuda_standin_path, 'TEST_LARGE=8'],
      depends: cuda_standin,
      suite: quick ? [] : 'slow',
      timeout: 600,
    )
  endif
endforeach

heavy = ['--filter', '@(leaks|large)/*', '--jobs=1']
test('cuda-heavy', test_cuda, args: heavy, suite: 'gpu', is_parallel: false, timeout: 600)
if nvcc.found()
  test(
    'standin-cuda-pretend',
    test_cuda,
    args: ['--filter', 'pretend/*'],
    env: [cuda_standin_path],
    depends: cuda_standin,
    timeout: 600,
  )
  test(
    'standin-cuda-heavy',
    test_cuda,
    args: heavy,
    env: [cuda_standin_path],
    depends: cuda_standin,
    suite: 'slow',
    timeout: 600,
  )
endif
