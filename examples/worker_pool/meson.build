worker_pool = executable(
  'worker_pool',
  'worker_pool.c',
  protoc_generator.process('pool.proto'),
  dependencies: covey_dep,
)
