subdir('job')
subdir('tensors')
