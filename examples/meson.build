# Compiles a program's own .proto files, which may import Covey's.
protoc_generator = generator(
  protoc,
  output: ['@BASENAME@.pb-c.c', '@BASENAME@.pb-c.h'],
  arguments: ['-I', '@CURRENT_SOURCE_DIR@', '-I', proto_root, '--c_out', '@BUILD_DIR@', '@PLAINNAME@'],
)

subdir('hello')
subdir('tutorial')
subdir('param_server')
subdir('worker_pool')
subdir('unit_test')
subdir('recovery')
subdir('data_parallel')
subdir('backend')
subdir('kernel_send')
subdir('nccl')
subdir('weight_sync')
subdir('rl_loop')
subdir('kv_transfer')
