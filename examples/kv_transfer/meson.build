kv_protos = protoc_generator.process('kv.proto')
kv_prefill = executable('kv_prefill', 'prefill.c', kv_protos, dependencies: covey_dep)
kv_decode = executable('kv_decode', 'decode.c', kv_protos, dependencies: covey_dep)
