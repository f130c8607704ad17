/* A user's program: one process writes a tensor into another's memory. */
#include <covey/transport.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    COUNT = 100000
};

typedef struct {
    uint8_t address[COVEY_BIND_BYTES];
    size_t address_length;
    covey_handle tensor;
} invitation;

/* The library has a thread_start() of its own, which must stay apart from this one. */
int thread_start(void);
int thread_start(void)
{
    return -1;
}

static covey_status receive(covey_transport *transport, covey_buffer *buffer, int other)
{
    invitation mine = {.tensor = *covey_buffer_handle(buffer)};
    COVEY_TRY(covey_transport_bind(transport, mine.address, &mine.address_length));
    char done;
    if (write(other, &mine, sizeof mine) != sizeof mine || read(other, &done, 1) != 1)
        return covey_fail(COVEY_PEER_LOST, "the writer has gone");
    const float *values = covey_buffer_data(buffer);
    for (int i = 0; i < COUNT; i++)
        if (values[i] != (float)i)
            return covey_fail(COVEY_CORRUPT, "value %d is wrong", i);
    printf("received %d values\n", COUNT);
    return COVEY_OK;
}

static covey_status write_to(covey_transport *transport, covey_buffer *buffer, int other)
{
    float *values = covey_buffer_data(buffer);
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)i;
    invitation theirs;
    if (recv(other, &theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs)
        return covey_fail(COVEY_PEER_LOST, "the receiver has gone");
    COVEY_TRY(covey_finish(covey_transport_connect(transport, theirs.address, theirs.address_length,
                                                   COVEY_SECONDS(30), NULL)));
    COVEY_TRY(covey_finish(covey_write(covey_buffer_view(buffer), &theirs.tensor, 0, NULL)));
    return write(other, "", 1) == 1 ? COVEY_OK : covey_fail(COVEY_PEER_LOST, "no receiver");
}

int main(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return 1;
    pid_t writer = fork();
    if (writer < 0)
        return 1;
    close(ends[writer == 0]);

    covey_transport *transport = NULL;
    covey_buffer *buffer;
    covey_status status = covey_transport_create(NULL, &transport);
    if (status == COVEY_OK)
        status = covey_buffer_alloc(transport, COUNT * sizeof(float), NULL, &buffer);
    if (status == COVEY_OK)
        status = (writer ? receive : write_to)(transport, buffer, ends[writer != 0]);
    if (status != COVEY_OK)
        fprintf(stderr, "move_tensor: %s\n", covey_error());
    close(ends[writer != 0]);
    covey_transport_destroy(transport);

    int writer_status = 0;
    if (writer && waitpid(writer, &writer_status, 0) < 0)
        return 1;
    return status != COVEY_OK || writer_status != 0;
}
