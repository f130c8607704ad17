rl_loop = executable(
  'rl_loop',
  'rl_loop.c',
  protoc_generator.process('rl.proto'),
  dependencies: covey_dep,
)
