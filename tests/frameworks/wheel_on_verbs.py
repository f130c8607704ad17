"""For the Soft-RoCE guest: the wheel finds the host's libibverbs and its NIC driver."""

import covey
import numpy

source, target = numpy.arange(1 << 18), numpy.zeros(1 << 18, int)
with covey.Transport() as writer, covey.Transport() as owner:
    writer.connect(owner.bind())
    remote = owner.register_tensor(target).to_remote_buffer()
    route = writer.write(writer.register_tensor(source).to_view(), remote, backend="verbs")
assert route.backend == "verbs" and (source == target).all()
print(route)
