/*
 * Promise 8. A stranger dials a port that one of the job's own processes listens at, and sends
 * noise, or the listener's own hello with a guess at the proof, or nothing. It must be hung up on,
 * having heard no more than a hello, and a proof of zeroes or a TLS alert.
 */
#include "conn/handshake.h"
#include "tests/chaos/dice.h"
#include "tests/chaos/director/stage.h"

#include <errno.h>
#include <glob.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_STRANGERS 16
#define ALERT_RECORD 21 /* the first of an alert's bytes */
#define ALERT_BYTES 7
#define WHOLE_BYTES (HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES)

typedef struct {
    bool present, spoken;
    enum {
        NOISE,
        GUESS,
        SILENCE,
        MANNERS
    } manner;
    int fd;
    process owner;
    uint32_t host;
    uint16_t port;
    int64_t since;
    uint8_t heard[WHOLE_BYTES + 1];
    size_t heard_bytes;
} stranger;

static stranger strangers[MOST_STRANGERS];

static bool has_socket(const glob_t *descriptors, unsigned long inode)
{
    struct stat about;
    for (size_t i = 0; i < descriptors->gl_pathc; i++) {
        if (stat(descriptors->gl_pathv[i], &about) == 0 && S_ISSOCK(about.st_mode) &&
            about.st_ino == inode)
            return true;
    }
    return false;
}

/* One of the process's listening sockets, by chance. */
static bool port_choose(pid_t pid, struct sockaddr_in *address)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/fd/*", pid);
    glob_t descriptors = {0};
    FILE *table = glob(line, 0, NULL, &descriptors) == 0 ? process_file(pid, "net/tcp") : NULL;
    uint64_t found = 0;
    while (table && fgets(line, sizeof line, table)) {
        unsigned host, port, state;
        unsigned long inode;
        const char *columns = "%*d: %x:%x %*s %x %*s %*s %*s %*s %*s %lu";
        // NOLINTNEXTLINE(cert-err34-c): the kernel's own numbers
        int fields = sscanf(line, columns, &host, &port, &state, &inode);
        if (fields != 4 || state != TCP_LISTEN || !has_socket(&descriptors, inode))
            continue;
        if (!host)
            breach("promise 8: pid %d listens on every interface, at port %u", pid, port);
        else if (one_in(&stage.dice, ++found))
            *address = (struct sockaddr_in){AF_INET, htons((uint16_t)port), {host}, {0}};
    }
    if (table)
        fclose(table);
    globfree(&descriptors);
    return found;
}

bool stranger_knock(process owner, uint32_t host)
{
    stranger *one = strangers;
    while (one < strangers + MOST_STRANGERS && one->present)
        one++;
    struct sockaddr_in address;
    if (one == strangers + MOST_STRANGERS || !port_choose(owner.pid, &address) ||
        !process_lives(owner))
        return false;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0 && errno != EINPROGRESS) {
        close(fd);
        return false;
    }
    *one = (stranger){.present = true,
                      .manner = dice_below(&stage.dice, stage.may_start_long ? MANNERS : SILENCE),
                      .fd = fd,
                      .owner = process_copy(owner),
                      .host = host,
                      .port = ntohs(address.sin_port),
                      .since = steady_now()};
    event("a stranger dials port %u of pid %d", one->port, owner.pid);
    return true;
}

static void stranger_speak(stranger *one)
{
    uint8_t words[4096];
    pattern_fill(words, sizeof words, stage.dice);
    if (one->manner == GUESS)
        memcpy(words, one->heard, HANDSHAKE_PREAMBLE_BYTES);
    if (one->manner != SILENCE)
        (void)send(one->fd, words, sizeof words, MSG_NOSIGNAL);
    one->spoken = true;
}

static void stranger_leave(stranger *one)
{
    close(one->fd);
    process_forget(&one->owner);
    one->present = false;
}

static void stranger_review(stranger *one)
{
    static const uint8_t zeroes[HANDSHAKE_PROOF_BYTES];
    ssize_t got =
        recv(one->fd, one->heard + one->heard_bytes, sizeof one->heard - one->heard_bytes, 0);
    bool hung_up = got == 0 || (got < 0 && errno != EAGAIN);
    one->heard_bytes += got > 0 ? (size_t)got : 0;
    const uint8_t *answer = one->heard + HANDSHAKE_PREAMBLE_BYTES;
    if (*answer == ALERT_RECORD
            ? one->heard_bytes > HANDSHAKE_PREAMBLE_BYTES + ALERT_BYTES
            : one->heard_bytes > WHOLE_BYTES || memcmp(answer, zeroes, sizeof zeroes) != 0)
        breach("promise 8: port %u has let a stranger in", one->port);
    if (one->heard_bytes >= HANDSHAKE_PREAMBLE_BYTES && !one->spoken)
        stranger_speak(one);
    if (hung_up && one->spoken)
        count(TALLY_KNOCKED);
    /* A cut can swallow the reset that a dying process sends. */
    if (hung_up || !process_lives(one->owner) || stage.hosts[one->host].harm.open)
        stranger_leave(one);
    else if (steady_now() - one->since > PATIENCE)
        breach("promise 8: port %u has not hung up on a stranger", one->port);
}

bool strangers_review(void)
{
    bool none = true;
    for (stranger *one = strangers; one < strangers + MOST_STRANGERS; one++) {
        if (one->present)
            stranger_review(one);
        none &= !one->present;
    }
    return none;
}

void strangers_leave(void)
{
    for (stranger *one = strangers; one < strangers + MOST_STRANGERS; one++) {
        if (one->present)
            stranger_leave(one);
    }
}
