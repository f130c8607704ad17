if not nvcc.found()
  subdir_done()
endif

cuda_libraries = [cuda_root / 'lib64', cuda_root / 'lib']
cuda_includes = ['-isystem', cuda_root / 'include']
libnccl = cc.find_library('nccl', dirs: cuda_libraries, required: false)
if not libnccl.found() or not cc.has_header('nccl.h', args: cuda_includes)
  subdir_done()
endif

nccl_example = executable(
  'nccl',
  'start_nccl.c',
  protoc_generator.process('sum.proto'),
  c_args: cuda_includes,
  dependencies: [covey_dep, libnccl],
)
test('example-nccl', nccl_example, suite: 'gpu', timeout: 120)
