#include "launcher/support/slurm.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/local_socket.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define FIRST_SPECIAL_STEP 0xfffffff0UL /* the batch script, salloc's shell and the like */
#define LOOK_EVERY COVEY_MILLISECONDS(10)

static unsigned long number_of(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtoul(text, NULL, 10) : 0;
}

/* A rank of Covey, mpirun or torchrun inherits Slurm's variables, but the nodes are not its own. */
static bool is_inside_a_launch(void)
{
    return getenv("COVEY_TICKET_FD") || getenv("OMPI_COMM_WORLD_SIZE") ||
           getenv("MPI_LOCALNRANKS") || getenv("TORCHELASTIC_RUN_ID");
}

slurm_place slurm_place_find(void)
{
    slurm_place place = {0};
    if (!number_of("SLURM_JOB_ID") || is_inside_a_launch())
        return place;
    if (!getenv("SLURM_STEP_ID") || number_of("SLURM_STEP_ID") >= FIRST_SPECIAL_STEP) {
        place.spans = number_of("SLURM_JOB_NUM_NODES") > 1 || number_of("SLURM_HET_SIZE") > 1;
    } else if (number_of("SLURM_STEP_NUM_TASKS") > 1) {
        place.spans = true;
        place.step_nodes = getenv("SLURM_STEP_NODELIST");
        place.stands_by = number_of("SLURM_PROCID") != 0;
        snprintf(place.step_name, sizeof place.step_name, "covey-step-%lu.%lu",
                 number_of("SLURM_JOB_ID"), number_of("SLURM_STEP_ID"));
    }
    return place;
}

/* An abstract address, which leaves no file behind. */
static socklen_t step_address(const char *step_name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, STEP_NAME_BYTES, "%s", step_name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

/* It accepts nobody: the connections wait in its backlog, and are reset when it closes. */
void step_hold(const char *step_name)
{
    struct sockaddr_un address;
    socklen_t length = step_address(step_name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, length) != 0 || listen(fd, SOMAXCONN)))
        close(fd);
}

covey_status step_stand_by(const char *step_name)
{
    /* A task that died of a warning, or before the ranks have saved, could end the step. */
    static const int job_signals[] = {SIGTERM, SIGINT, SIGUSR1, SIGUSR2};
    for (size_t i = 0; i < sizeof job_signals / sizeof *job_signals; i++)
        signal(job_signals[i], SIG_IGN);

    struct sockaddr_un address;
    socklen_t length = step_address(step_name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return fail_errno(errno, "cannot make a socket");
    int64_t until = clock_after(setting_number(SETTING_START_TIMEOUT));
    bool connected;
    while (!(connected = connect(fd, (struct sockaddr *)&address, length) == 0) &&
           clock_now() < until)
        poll(NULL, 0, poll_timeout(clock_after(LOOK_EVERY)));
    while (connected && local_socket_is_ours(fd) &&
           poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) < 0)
        continue;
    close(fd);
    return COVEY_OK;
}
