check_model = find_program('../model/check-model')
test('channel-model', check_model, args: files('protocol.pml'), suite: 'model')
foreach rule, fault : {
  'CREDIT_WAIT': 'assertion violated',
  'DATA_FIRST': 'assertion violated',
  'LANE_ORDER': 'assertion violated',
  'COUNTER_ORDER': 'invalid end state',
  'DRAIN': 'assertion violated',
  'FLUSH': 'assertion violated',
}
  test(
    'channel-model-fails-without-' + rule.to_lower().replace('_', '-'),
    check_model,
    args: [files('protocol.pml'), rule, fault],
    suite: 'model',
  )
endforeach

channel_stand_ins = []
foreach name : ['buffer_alloc', 'cuda_device_wait', 'cuda_host_register', 'cuda_host_unregister',
  'transport_monitor']
  channel_stand_ins += '-Wl,--wrap=covey_' + name
endforeach

test_channel = executable(
  'test-channel',
  files('ends.c', 'held.c', 'script_threads.c'),
  files('test_device.c', 'test_open.c', 'test_order.c', 'test_stream.c'),
  link_args: channel_stand_ins,
  dependencies: [test_support_dep, covey_internal_dep],
)
test('channel', test_channel, args: ['--filter', '!(verbs/*)'], timeout: 300)
test('channel-verbs', test_channel, args: ['--filter', 'verbs/*'], suite: 'verbs', timeout: 600)

if nvcc.found()
  test_channel_gpu = executable(
    'test-channel-gpu',
    files('ends.c', 'script_gpu.c', 'test_device.c'),
    custom_target(
      input: custom_target(
        input: 'script_kernel.cu',
        output: 'script_kernel.fatbin',
        depfile: 'script_kernel.d',
        command: [nvcc_fatbin, nvcc_channel_args],
      ),
      output: 'script_image.c',
      command: [embed_as, 'script_image', '@INPUT@'],
      capture: true,
    ),
    dependencies: [test_support_dep, covey_internal_dep],
  )
  test('channel-gpu', test_channel_gpu, args: '--jobs=1', suite: 'gpu', timeout: 600, is_parallel: false)
endif
