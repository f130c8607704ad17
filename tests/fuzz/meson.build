fuzz_targets = static_library(
  'fuzz-targets',
  files(
    'checkpoints.c',
    'exits.c',
    'feed.c',
    'handles.c',
    'handshake.c',
    'libfuzzer.c',
    'links.c',
    'meshes.c',
    'messages.c',
    'mutator.c',
    'notation.c',
    'patches.c',
    'reports.c',
    'rings.c',
    'rounds.c',
    'target.c',
    'text.c',
    'transport.c',
  ),
  dependencies: covey_internal_dep.partial_dependency(compile_args: true, includes: true, sources: true),
)

# See exits.h.
fuzz_link_args = []
foreach name : ['connect', 'execvpe', 'getaddrinfo', 'kill', 'process_vm_readv', 'process_vm_writev', 'vfork']
  fuzz_link_args += '-Wl,--wrap=' + name
endforeach

fuzz_dep = declare_dependency(
  link_whole: fuzz_targets,
  link_with: launcher_parts,
  link_args: fuzz_link_args,
  dependencies: covey_internal_dep,
)

test(
  'fuzz',
  executable(
    'test-fuzz',
    files('bounds.c', 'replay.c'),
    link_args: ['-Wl,--wrap=malloc', '-Wl,--wrap=calloc', '-Wl,--wrap=realloc', '-Wl,--wrap=reallocarray'],
    c_args: '-DFUZZ_INPUTS="@0@"'.format(meson.current_source_dir()),
    dependencies: [fuzz_dep, test_support_dep],
  ),
  timeout: 120,
)

# As scripts/fuzz configures it.
if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable('covey-fuzz', link_args: '-fsanitize=fuzzer', dependencies: fuzz_dep)
endif
