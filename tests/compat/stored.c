#include "tests/compat/stored.h"

#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

bool is_recording(void)
{
    return getenv("TEST_RECORD") != NULL;
}

static char *scratch(size_t length)
{
    return (char *)test_format("%*s", (int)length, "");
}

const char *hex_of(const void *bytes, size_t length)
{
    return sodium_bin2hex(scratch(2 * length), 2 * length + 1, bytes, length);
}

stored_bytes bytes_of(const char *hex)
{
    size_t digits = strlen(hex);
    stored_bytes bytes = {(uint8_t *)scratch(digits), 0};
    assert_true(sodium_hex2bin(bytes.data, digits, hex, digits, "\n", &bytes.length, NULL) == 0);
    return bytes;
}

stored_bytes assert_stored(const char *name, const void *bytes, size_t length)
{
    const char *path = test_format("%s/%s.hex", RECORD, name), *now = hex_of(bytes, length);
    if (is_recording() && access(path, F_OK) != 0)
        test_write_file(path, test_format("%s\n", now), 2 * length + 1);
    stored_bytes then = bytes_of(test_read_file(path, NULL));
    cr_assert_str_eq(now, hex_of(then.data, then.length), "%s has changed\nfrom %s\nto   %s", name,
                     hex_of(then.data, then.length), now);
    return then;
}

stored_bytes assert_stored_comes(const char *name, int fd, size_t length)
{
    char *bytes = scratch(length);
    for (size_t have = 0; have < length;) {
        cr_assert(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000) == 1, "%s is too short", name);
        ssize_t count = read(fd, bytes + have, length - have);
        assert_true(count > 0);
        have += (size_t)count;
    }
    return assert_stored(name, bytes, length);
}

stored_bytes assert_stored_waits(const char *name, int fd)
{
    int waiting = 0;
    assert_true(ioctl(fd, FIONREAD, &waiting) == 0 && waiting > 0);
    return assert_stored_comes(name, fd, (size_t)waiting);
}

void stored_write(int fd, stored_bytes bytes)
{
    assert_true(write(fd, bytes.data, bytes.length) == (ssize_t)bytes.length);
}

void sockets_open(int ends[2])
{
    assert_true(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
}
