/*
 * A kernel computes rows and sends each to another process as soon as it is ready.
 *
 *     nvcc -arch=native kernel_send.cu $(pkg-config --cflags --libs covey) -o kernel_send
 *     ./kernel_send        the kernel stores straight into the receiver's ring
 *     ./kernel_send tcp    the same kernel, through the proxy thread and TCP
 */
#include <covey/cuda.h>
#include <covey/device.cuh>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROWS 4096
#define WIDTH 2048
#define TIMEOUT COVEY_SECONDS(30)

static __host__ __device__ uint32_t cell(uint32_t row, uint32_t column)
{
    return row * row + column;
}

static __global__ void produce(covey_device_channel *channel)
{
    __shared__ uint32_t cells[WIDTH];
    for (uint32_t row = 0; row < ROWS; row++) {
        for (uint32_t column = threadIdx.x; column < WIDTH; column += blockDim.x)
            cells[column] = cell(row, column);
        if (covey_device_send(channel, cells, sizeof cells, TIMEOUT) != COVEY_OK)
            return;
    }
}

static covey_status send_rows(covey_channel *channel)
{
    covey_device_channel *lent;
    COVEY_TRY(covey_channel_lend(channel, COVEY_GPU(0), NULL, &lent));
    printf("sending %s\n",
           covey_channel_direct(channel) ? "by direct stores" : "through the proxy");
    produce<<<1, 256>>>(lent);
    if (cudaError_t error = cudaGetLastError())
        return covey_fail(COVEY_FAILED, "cannot launch: %s", cudaGetErrorString(error));
    return covey_channel_reclaim(channel); /* waits for the kernel, and says why if it gave up */
}

static covey_status receive_rows(covey_channel *channel)
{
    for (uint32_t row = 0; row < ROWS; row++) {
        uint32_t cells[WIDTH];
        COVEY_TRY(covey_channel_receive(channel, cells, sizeof cells, TIMEOUT));
        for (uint32_t column = 0; column < WIDTH; column++) {
            if (cells[column] != cell(row, column))
                return covey_fail(COVEY_CORRUPT, "row %u is wrong", row);
        }
    }
    printf("received %d rows, all correct\n", ROWS);
    return COVEY_OK;
}

/* Any carrier will do for the ends' bytes: here a socket, in a job an actor message. */
static covey_status meet(covey_channel *channel, int carrier)
{
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    COVEY_TRY(covey_channel_bind(channel, bytes, &length));
    ssize_t theirs = write(carrier, bytes, length) > 0 ? read(carrier, bytes, sizeof bytes) : -1;
    if (theirs <= 0)
        return covey_fail(COVEY_PEER_LOST, "the other process has gone");
    return covey_finish(covey_channel_connect(channel, bytes, theirs, TIMEOUT));
}

static covey_status run(const char *backend, int carrier, bool sends)
{
    covey_transport_options options = {sizeof options};
    options.backend = backend;
    covey_transport *transport;
    covey_channel *channel;
    int32_t gpus;
    COVEY_TRY(covey_cuda_device_count(&gpus));
    COVEY_TRY(covey_transport_create(&options, &transport));
    COVEY_TRY(covey_channel_create(transport, NULL, &channel));
    COVEY_TRY(meet(channel, carrier));
    COVEY_TRY(sends ? send_rows(channel) : receive_rows(channel));
    COVEY_TRY(covey_finish(covey_channel_close(channel, TIMEOUT)));
    covey_transport_destroy(transport);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    int carriers[2];
    pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, carriers) == 0 ? fork() : -1;
    if (child < 0) {
        perror("kernel_send");
        return 1;
    }
    bool sends = child > 0;
    close(carriers[!sends]);
    covey_status status = run(argc > 1 ? argv[1] : NULL, carriers[sends], sends);
    if (status != COVEY_OK) {
        fprintf(stderr, "%s: %s\n", sends ? "sender" : "receiver", covey_error());
        return status == COVEY_UNAVAILABLE ? 77 : 1; /* 77: there is no GPU */
    }
    int ending = 0;
    return sends && (waitpid(child, &ending, 0) < 0 || ending != 0);
}
