/* Every packet to and from node1 of scripts/with-cluster, while weights cross to node2 and back. */
#include "conn/handshake.h"
#include "tests/launcher/jobs.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <openssl/evp.h>
#include <sched.h>
#include <stdio.h>

#define NODE1 "/run/netns/node1"
#define MOST_BYTES (128 << 20)
#define TENSOR_BYTES (1 << 20)
#define TENSOR_NAME "unreleased.layer.weight"
#define VALUES "0123-the-values-of-a-tensor-4567" /* over and over */
#define PHRASE "what-this-job-and-no-listener-knows"

/* An actor's name, two messages' names, and the tensor's name and bytes. */
static const char *const private_words[] = {"generator", "Train", "Setup", TENSOR_NAME, VALUES};

#define WORD_COUNT (sizeof private_words / sizeof *private_words)

TestSuite(capture, .init = cluster_require);

typedef struct {
    char *bytes;
    size_t length;
} recording;

/* The socket's buffer holds all that a run sends. */
static int tap_open(void)
{
    int own = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    int node = open(NODE1, O_RDONLY | O_CLOEXEC);
    assert_true(setns(node, CLONE_NEWNET) == 0);
    int tap = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_ll link = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(ETH_P_ALL),
                               .sll_ifindex = (int)if_nametoindex("eth0")};
    assert_true(link.sll_ifindex &&
                setsockopt(tap, SOL_SOCKET, SO_RCVBUFFORCE, &(int){MOST_BYTES}, sizeof(int)) == 0 &&
                bind(tap, (struct sockaddr *)&link, sizeof link) == 0);
    assert_true(setns(own, CLONE_NEWNET) == 0);
    close(own);
    close(node);
    return tap;
}

static recording record(const char *const *argv)
{
    int tap = tap_open();
    assert_exits(program_start(argv), 0);
    recording made = {malloc(MOST_BYTES), 0};
    for (ssize_t count;
         (count = recv(tap, made.bytes + made.length, MOST_BYTES - made.length, 0)) > 0;)
        made.length += (size_t)count;
    struct tpacket_stats counts;
    assert_true(
        getsockopt(tap, SOL_PACKET, PACKET_STATISTICS, &counts, &(socklen_t){sizeof counts}) == 0);
    cr_assert(!counts.tp_drops && made.length < MOST_BYTES, "the capture is not whole");
    close(tap);
    return made;
}

static bool holds(const recording *traffic, const void *bytes, size_t length)
{
    return memmem(traffic->bytes, traffic->length, bytes, length);
}

/* As they are, in hexadecimal, or in base64 at any of its three alignments. */
static bool holds_encoded(const recording *traffic, const uint8_t *bytes, size_t length)
{
    char text[256];
    bool found = holds(traffic, bytes, length);
    for (size_t i = 0; i < length; i++)
        (void)snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    found |= holds(traffic, text, 2 * length);
    for (int skipped = 0; skipped < 3; skipped++) {
        int count =
            EVP_EncodeBlock((uint8_t *)text, bytes + skipped, ((int)length - skipped) / 3 * 3);
        found |= holds(traffic, text, (size_t)count);
    }
    return found;
}

static bool holds_secret(const recording *traffic, const char *file)
{
    shared_secret hashed;
    assert_ok(secret_load(file, &hashed));
    return holds_encoded(traffic, (const uint8_t *)PHRASE, strlen(PHRASE)) ||
           holds_encoded(traffic, hashed.bytes, sizeof hashed.bytes);
}

static const char *checkpoint_make(void)
{
    const char *path = test_format("%s/in.safetensors", test_directory());
    const char *header =
        test_format("{\"%s\":{\"dtype\":\"U8\",\"shape\":[%d],\"data_offsets\":[0,%d]}}",
                    TENSOR_NAME, TENSOR_BYTES, TENSOR_BYTES);
    FILE *file = fopen(path, "wbe");
    assert_true(file && fwrite(&(uint64_t){strlen(header)}, sizeof(uint64_t), 1, file) == 1 &&
                fputs(header, file) >= 0);
    for (size_t i = 0; i < TENSOR_BYTES / strlen(VALUES); i++)
        assert_true(fputs(VALUES, file) >= 0);
    assert_true(fclose(file) == 0);
    return path;
}

/* The run with encryption off shows that the search can find what it looks for. */
static void assert_private(const char *starter, const char *hosts)
{
    const char *secret = test_secret_file(PHRASE), *checkpoint = checkpoint_make();
    const char *trace = test_format("%s/trace.json", test_directory());
    for (int encrypted = 0; encrypted < 2; encrypted++) {
        assert_true((encrypted ? unsetenv("COVEY_ENCRYPTION")
                               : setenv("COVEY_ENCRYPTION", "off", true)) == 0);
        recording traffic =
            record(ARGS(COVEY, "run", starter, hosts, "--secret-file", secret, "--trace", trace,
                        WEIGHT_SYNC, "--in", checkpoint, "--steps", "1"));
        cr_assert_gt(traffic.length, TENSOR_BYTES / 2);
        for (size_t i = 0; i < WORD_COUNT; i++)
            cr_assert_eq(holds(&traffic, private_words[i], strlen(private_words[i])), !encrypted,
                         "\"%s\" is %s the capture", private_words[i], encrypted ? "in" : "not in");
        cr_assert_not(holds_secret(&traffic, secret), "the secret is in the capture");
        free(traffic.bytes);
    }
}

Test(capture, holds_no_tensor_name_or_secret_under_ssh)
{
    assert_private("--hosts", "node1,node2");
}

Test(capture, holds_no_tensor_name_or_secret_under_slurm)
{
    assert_private("--slurm=--nodelist=node[1-2]", "-N2");
}

/* Agents read a file themselves. From a pipe, as when it is random, the secret has to be sent. */
Test(capture, holds_no_secret_that_is_sent_to_an_agent_even_with_encryption_off)
{
    const char *secret = test_secret_file(PHRASE);
    recording traffic = record(
        ARGS("env", "COVEY_ENCRYPTION=off", "bash", "-c",
             "\"$0\" exec --slurm --hosts node1 --secret-file <(cat \"$1\") true", COVEY, secret));
    cr_assert(holds(&traffic, "internal agent", 14));
    cr_assert_not(holds_secret(&traffic, secret));
    free(traffic.bytes);
}

Test(capture, would_hold_a_secret_that_srun_was_given_as_input)
{
    const char *secret = test_secret_file(PHRASE);
    recording traffic =
        record(ARGS("sh", "-c", "(echo; cat \"$0\") | base64 -w0 | srun -wnode1 wc -c", secret));
    cr_assert(holds_secret(&traffic, secret));
    free(traffic.bytes);
}
