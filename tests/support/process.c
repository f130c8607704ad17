/* Children that run a function, and programs whose output is captured. */
#include "tests/support/inside.h"

#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_PROCESSES = 1024,
    MOST_WAIT_MILLISECONDS = 120000
};

static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t running[MOST_PROCESSES];

static void running_replace(pid_t from, pid_t to)
{
    pthread_mutex_lock(&running_lock);
    size_t at = 0;
    while (at < MOST_PROCESSES && running[at] != from)
        at++;
    if (at < MOST_PROCESSES)
        running[at] = to;
    pthread_mutex_unlock(&running_lock);
    assert_true(at < MOST_PROCESSES);
}

__attribute__((destructor)) static void reap_running(void)
{
    for (size_t i = 0; i < MOST_PROCESSES; i++)
        if (running[i] && kill(running[i], SIGKILL) == 0)
            waitpid(running[i], NULL, 0);
}

/* `streams` become the standard streams; -1 keeps ours. */
static pid_t process_start(const char *const *argv, const int streams[3], bool own_group)
{
    /* It marks Criterion's workers, and would make one of a child. */
    if (getenv("BXFI_MAP"))
        unsetenv("BXFI_MAP");
    pid_t parent = getpid(), pid = fork();
    require(pid >= 0);
    if (pid > 0) {
        running_replace(0, pid);
        return pid;
    }
    bool ready = prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
                 (!own_group || setpgid(0, 0) == 0);
    for (int fd = 0; fd < 3; fd++)
        ready = ready && (streams[fd] < 0 || dup2(streams[fd], fd) == fd);
    /* A shell's background job inherits these as ignored. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    if (ready && execvp(argv[0], (char *const *)argv) != 0)
        perror(argv[0]);
    _exit(127);
}

static int process_reap(pid_t pid)
{
    int status;
    require(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid);
    running_replace(pid, 0);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

/* As in ps, or 0 if it has gone. */
static char state_read(const char *path)
{
    char text[512];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t length = read(fd, text, sizeof text);
    close(fd);
    const char *name_end = length > 2 ? memrchr(text, ')', (size_t)length - 2) : NULL;
    return name_end ? name_end[2] : '\0';
}

static bool threads_have_stopped(pid_t pid)
{
    glob_t found = {0};
    bool stopped = glob(test_format("/proc/%d/task/*/stat", pid), 0, NULL, &found) == 0;
    for (size_t i = 0; stopped && i < found.gl_pathc; i++)
        stopped = state_read(found.gl_pathv[i]) == 'T';
    globfree(&found);
    return stopped;
}

void process_stop(pid_t pid)
{
    siginfo_t about;
    require(pid > 0 && kill(pid, SIGSTOP) == 0);
    if (TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)pid, &about, WSTOPPED | WEXITED | WNOWAIT)) == 0) {
        assert_true(about.si_code == CLD_STOPPED);
        return;
    }
    assert_eventually(threads_have_stopped(pid));
}

void process_resume(pid_t pid)
{
    require(pid > 0 && kill(pid, SIGCONT) == 0);
}

static char process_state(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    return state_read(path);
}

bool process_alive(pid_t pid)
{
    char state = process_state(pid);
    return state && state != 'Z' && state != 'X';
}

/* ---- Children ---- */

typedef struct {
    uintptr_t function; /* its distance from child_main(), which is the same in every process */
    size_t size;
} child_order;

test_child child_start(test_child_fn *function, const void *arg, size_t size)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    pid_t pid = process_start(ARGS("/proc/self/exe", CHILD_FLAG), (int[]){ends[1], -1, -1}, false);
    close(ends[1]);
    test_child child = {.pid = pid, .socket = ends[0]};
    child_order order = {(uintptr_t)function - (uintptr_t)child_main, size};
    child_send(&child, &order, sizeof order);
    child_send(&child, arg, size);
    return child;
}

int child_main(void)
{
    test_in_child = true;
    test_child parent = {.pid = getppid(), .socket = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3)};
    require(parent.socket >= 0 && freopen("/dev/null", "r", stdin));
    child_order order;
    child_receive(&parent, &order, sizeof order);
    void *arg = order.size ? test_allocate(order.size) : NULL;
    child_receive(&parent, arg, order.size);
    ((test_child_fn *)((uintptr_t)child_main + order.function))(&parent, arg);
    return EXIT_SUCCESS;
}

void child_send(test_child *other, const void *bytes, size_t size)
{
    order_through_peer();
    for (size_t done = 0; done < size;) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(other->socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL));
        if (sent < 0)
            test_fail(__FILE__, __LINE__, "process %d has gone, and cannot be sent to", other->pid);
        done += (size_t)sent;
    }
}

bool child_try_receive(test_child *other, void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(recv(other->socket, (char *)bytes + done, size - done, 0));
        if (got <= 0)
            return false;
        done += (size_t)got;
    }
    order_through_peer();
    return true;
}

void child_receive(test_child *other, void *bytes, size_t size)
{
    if (!child_try_receive(other, bytes, size))
        test_fail(__FILE__, __LINE__, "process %d went before it sent %zu bytes", other->pid, size);
}

void child_meet(test_child *other)
{
    char token = 'm';
    child_send(other, &token, 1);
    child_receive(other, &token, 1);
}

int child_wait(test_child *child)
{
    close(child->socket);
    child->socket = -1;
    /*
     * A test that failed may have left it stopped. Signal it only then: SIGCONT would also cancel
     * the stop by which LeakSanitizer inspects a process at its exit.
     */
    if (process_state(child->pid) == 'T')
        process_resume(child->pid);
    return process_reap(child->pid);
}

void child_finish(test_child *child)
{
    int status = child_wait(child);
    if (status != 0)
        test_fail(__FILE__, __LINE__, "child %d ended with status %d", child->pid, status);
}

void child_kill(test_child *child)
{
    require(child->pid > 0 && kill(child->pid, SIGKILL) == 0);
    child_wait(child);
}

/* ---- Programs ---- */

/* A file, not a pipe: a program never blocks on it, and an orphan cannot hold it open against us.
 */
static int capture_open(void)
{
    int fd = memfd_create("test-output", MFD_CLOEXEC);
    require(fd >= 0 && fcntl(fd, F_SETFL, O_APPEND) == 0);
    return fd;
}

static void capture_read(int fd, char **text)
{
    struct stat about;
    require(fstat(fd, &about) == 0);
    char *larger = realloc(*text, (size_t)about.st_size + 1);
    require(larger);
    *text = larger;
    require(pread(fd, larger, (size_t)about.st_size, 0) == about.st_size);
    larger[about.st_size] = '\0';
}

static void program_read(test_program *program)
{
    if (program->out_file < 0)
        return;
    capture_read(program->out_file, &program->out);
    capture_read(program->err_file, &program->err);
}

test_program *program_start(const char *const *argv)
{
    test_program *program = test_allocate(sizeof *program);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    require(nothing >= 0);
    program->out_file = capture_open();
    program->err_file = capture_open();
    program->pid =
        process_start(argv, (int[]){nothing, program->out_file, program->err_file}, true);
    close(nothing);
    program_read(program);
    return program;
}

const char *program_await(test_program *program, const char *text)
{
    for (int waited = 0;; waited++) {
        bool alive = process_alive(program->pid);
        program_read(program);
        const char *found = strstr(program->out, text);
        if (!found)
            found = strstr(program->err, text);
        if (found)
            return found;
        if (!alive || waited == MOST_WAIT_MILLISECONDS)
            test_fail(__FILE__, __LINE__,
                      "the program never printed \"%s\"\nstderr: %s\nstdout: %s", text,
                      program->err, program->out);
        usleep(1000);
    }
}

int program_wait(test_program *program)
{
    if (program->out_file >= 0) {
        program->status = process_reap(program->pid);
        program_read(program);
        close(program->out_file);
        close(program->err_file);
        program->out_file = program->err_file = -1;
    }
    return program->status;
}

test_program *program_run(const char *const *argv)
{
    test_program *program = program_start(argv);
    program_wait(program);
    return program;
}
