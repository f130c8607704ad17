hello = executable('hello', 'hello.c', protoc_generator.process('train.proto'), dependencies: covey_dep)
