data_parallel = executable(
  'data_parallel',
  'data_parallel.c',
  protoc_generator.process('train.proto'),
  dependencies: [covey_dep, cc.find_library('m')],
)
