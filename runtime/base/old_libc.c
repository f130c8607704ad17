#include "base/old_libc.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* on every architecture */
#endif

pid_t thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}

int process_fd_open(pid_t pid)
{
    return (int)syscall(SYS_pidfd_open, pid, 0);
}

void monotonic_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes; /* none of these calls can fail in glibc */
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

const char *signal_name(int signal)
{
#define NAMED(name) [SIG##name] = #name
    static const char *const names[NSIG] = {
        NAMED(HUP),  NAMED(INT),    NAMED(QUIT), NAMED(ILL),   NAMED(TRAP),   NAMED(ABRT),
        NAMED(BUS),  NAMED(FPE),    NAMED(KILL), NAMED(USR1),  NAMED(SEGV),   NAMED(USR2),
        NAMED(PIPE), NAMED(ALRM),   NAMED(TERM), NAMED(CHLD),  NAMED(CONT),   NAMED(STOP),
        NAMED(TSTP), NAMED(TTIN),   NAMED(TTOU), NAMED(URG),   NAMED(XCPU),   NAMED(XFSZ),
        NAMED(PROF), NAMED(VTALRM), NAMED(POLL), NAMED(WINCH), NAMED(STKFLT), NAMED(PWR),
        NAMED(SYS),
    };
    return signal > 0 && signal < NSIG ? names[signal] : NULL;
}
