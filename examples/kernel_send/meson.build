if not nvcc.found()
  subdir_done()
endif

kernel_send = executable(
  'kernel_send',
  custom_target(
    input: 'kernel_send.cu',
    output: 'kernel_send.o',
    depfile: 'kernel_send.d',
    # These host options keep the C++ runtime out of a C link.
    command: [
      [nvcc, nvcc_args, nvcc_channel_args],
      '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics',
      ['-c', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  ),
  link_language: 'c',
  dependencies: [
    covey_dep,
    cc.find_library('cudart_static', dirs: [cuda_root / 'lib64', cuda_root / 'lib']),
    cc.find_library('dl', required: false),
    cc.find_library('rt', required: false),
  ],
)
test('example-kernel-send', kernel_send, suite: 'gpu', timeout: 120)
test('example-kernel-send-tcp', kernel_send, args: 'tcp', suite: 'gpu', timeout: 120)
