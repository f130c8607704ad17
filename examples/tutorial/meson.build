tutorial_programs = []
foreach name : ['count', 'survive', 'gather']
  tutorial_programs += executable(
    name,
    name + '.c',
    protoc_generator.process('tutorial.proto'),
    dependencies: covey_dep,
  )
endforeach

test(
  'docs-match-examples',
  find_program('../check-docs'),
  args: [covey_command, meson.current_build_dir()],
  depends: tutorial_programs,
  timeout: 300,
)
