subdir('inspect')
subdir('job')
subdir('tensors')
