bench_sources += files('device.c', 'host.c', 'session.c')

if nvcc.found()
  bench_sources += custom_target(
    input: custom_target(
      input: 'kernels.cu',
      output: 'channel_kernels.fatbin',
      depfile: 'channel_kernels.d',
      command: [nvcc_fatbin, nvcc_channel_args],
    ),
    output: 'channel_kernel_image.c',
    command: [embed_as, 'channel_kernel_image', '@INPUT@'],
    capture: true,
  )
endif
