project('outside', 'c')

executable('with-shared', 'move_tensor.c', dependencies: dependency('covey'))
executable('with-static', 'move_tensor.c', dependencies: dependency('covey', static: true))
