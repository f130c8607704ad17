sources += files(
  'agent.c',
  'console.c',
  'descendants.c',
  'ending.c',
  'environment.c',
  'output.c',
  'own_output.c',
  'placement.c',
  'proc.c',
  'process.c',
  'program.c',
  'wrapper.c',
)
