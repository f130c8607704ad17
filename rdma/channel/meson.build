sources += files(
  'backoff.c',
  'lend.c',
  'offer.c',
  'open.c',
  'operation.c',
  'sender.c',
  'proxy.c',
)

if nvcc.found()
  # For our own kernels that use covey/device.cuh, in a custom_target with a depfile.
  nvcc_channel_args = [
    ['-I', meson.project_source_root() / 'include', '-I', meson.project_source_root()],
    ['-lineinfo', '-MD', '-MF', '@DEPFILE@'],
  ]
endif
