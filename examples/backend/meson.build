# It takes Covey's functions from the program that loads it, so that a static one can too.
example_backend = shared_module(
  'procmem',
  'procmem.c',
  dependencies: covey_dep.partial_dependency(includes: true),
)
