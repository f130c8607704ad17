/*
 * The handler runs in a damaged process, so it uses neither the heap nor stdio, and writes each
 * line as soon as it is known. Two things can still go wrong, and each has a way out:
 *
 * - A step may fault, as the unwinder does on a smashed stack. The handler is then entered again,
 *   and jumps back to go on with the next step.
 * - A step may block, on a full stderr or on the loader's lock. An alarm then ends the process.
 */
#include "actors/job/crash.h"

#include "actor/dispatch.h"
#include "actors/job/catcher.h"
#include "base/old_libc.h"
#include "base/signal_stack.h"

#include <covey/mesh.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <setjmp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define REPORT_SECONDS 3
#define REPORT_BYTES 1900 /* all of it fits in a failure's stderr_tail */
#define MOST_FRAMES 64
#define NEAR_STACK_POINTER (64 << 10) /* a fault so close to it is taken for an overflow */

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
#define CRASH_SIGNALS (sizeof crash_signals / sizeof *crash_signals)

static char program_path[PATH_MAX];

/* Only the first thread to crash reports. */
static struct {
    _Atomic pid_t thread;
    _Atomic int signal;
    siginfo_t info;
    uintptr_t instruction, stack_pointer;
    sigjmp_buf next_step;
    void *frames[MOST_FRAMES];
    char line[512];
    size_t length, written;
} report;

/* ---- Lines ---- */

static void text_add(const char *text)
{
    for (; *text && report.length + 1 < sizeof report.line; text++)
        report.line[report.length++] = (char)((unsigned char)*text < ' ' ? '?' : *text);
}

static void number_add(uintptr_t number, unsigned base)
{
    char digits[24] = "", *at = digits + sizeof digits - 1;
    do
        *--at = "0123456789abcdef"[number % base];
    while (number /= base);
    text_add(base == 16 ? "0x" : "");
    text_add(at);
}

/* Returns false once the report is as long as it may be. */
static bool line_end(void)
{
    size_t length = report.length + 1;
    report.line[report.length] = '\n';
    report.length = 0;
    report.written += length;
    return report.written <= REPORT_BYTES && write(STDERR_FILENO, report.line, length) > 0;
}

/* ---- The steps ---- */

static void signal_tell(void)
{
    text_add(program_invocation_short_name);
    text_add(": crashed with SIG");
    text_add(signal_name(report.signal));
    if (report.info.si_code > 0 && report.info.si_code != SI_KERNEL) {
        uintptr_t address = (uintptr_t)report.info.si_addr;
        text_add(" at address ");
        number_add(address, 16);
        if (report.signal == SIGSEGV && report.stack_pointer &&
            address - report.stack_pointer + NEAR_STACK_POINTER < (uintptr_t)2 * NEAR_STACK_POINTER)
            text_add(" (a stack overflow)");
    }
    struct utsname host;
    text_add(" on ");
    text_add(uname(&host) == 0 ? host.nodename : "this host");
    text_add(", pid ");
    number_add((uintptr_t)getpid(), 10);
    (void)line_end();
}

static void handler_tell(void)
{
    const covey_ctx *actor = actor_running();
    if (!actor) {
        char thread[16] = "";
        (void)prctl(PR_GET_NAME, thread);
        text_add("  outside any handler, in the thread ");
        text_add(thread);
    } else {
        text_add("  in ");
        text_add(actor->running);
        text_add(" of ");
        text_add(actor->type->name);
        if ((actor->id & MESH_ACTOR_BIT) && !lock_is_held(&actor->lock)) {
            text_add(" rank ");
            number_add(covey_rank(actor), 10);
        }
    }
    (void)line_end();
}

/* Gives the address as addr2line wants it: within its file, wherever that was loaded. */
static void frame_add(char *address)
{
    Dl_info symbol;
    struct link_map *file;
    text_add("    ");
    if (!dladdr1(address, &symbol, (void **)&file, RTLD_DL_LINKMAP)) {
        number_add((uintptr_t)address, 16);
        return;
    }
    text_add(*file->l_name ? file->l_name : program_path);
    text_add(" ");
    number_add((uintptr_t)address - file->l_addr, 16);
    if (symbol.dli_sname) {
        text_add("  ");
        text_add(symbol.dli_sname);
    }
}

static _Unwind_Reason_Code frame_note(struct _Unwind_Context *context, void *arg)
{
    size_t *count = arg;
    report.frames[(*count)++] = (void *)_Unwind_GetIP(context); // NOLINT(performance-no-int-to-ptr)
    return *count < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Not backtrace(), whose first call loads libgcc_s: unsafe here, and slow at every proc's start. */
static void stack_unwind(void)
{
    (void)_Unwind_Backtrace(frame_note, &(size_t){0});
}

static void stack_tell(void)
{
    text_add("  stack, innermost first (`addr2line -fipe FILE ADDRESS` gives the line):");
    (void)line_end();
    size_t at = 0; /* the frames before the faulting one are the report's own */
    while (report.instruction && at < MOST_FRAMES &&
           (uintptr_t)report.frames[at++] != report.instruction) {
    }
    frame_add((char *)report.instruction); // NOLINT(performance-no-int-to-ptr)
    for (size_t count; line_end() && at < MOST_FRAMES && report.frames[at]; at += count) {
        for (count = 1; at + count < MOST_FRAMES && report.frames[at + count] == report.frames[at];)
            count++;
        /* A return address may belong to the line after the call. */
        frame_add((char *)report.frames[at] - 1);
        text_add(count > 1 ? "  (repeated)" : "");
    }
}

static void step_run(void (*step)(void))
{
    if (sigsetjmp(report.next_step, true) == 0)
        step();
    else if (report.length)
        (void)line_end();
}

/* ---- The handler ---- */

static void registers_note(const ucontext_t *context)
{
#if defined(__x86_64__)
    report.instruction = (uintptr_t)context->uc_mcontext.gregs[REG_RIP];
    report.stack_pointer = (uintptr_t)context->uc_mcontext.gregs[REG_RSP];
#elif defined(__aarch64__)
    report.instruction = context->uc_mcontext.pc;
    report.stack_pointer = context->uc_mcontext.sp;
#else
    (void)context;
#endif
}

static void on_alarm(int alarm_signal)
{
    (void)alarm_signal;
    signal_die(report.signal);
}

static void on_crash(int crash_signal, siginfo_t *info, void *context)
{
    pid_t reporter = 0, self = thread_id();
    if (!atomic_compare_exchange_strong(&report.thread, &reporter, self)) {
        if (reporter == self)
            siglongjmp(report.next_step, 1);
        for (;;) /* the reporter is about to end the process */
            pause();
    }
    int saved_errno = errno;
    report.signal = crash_signal;
    report.info = *info;
    registers_note(context);
    (void)sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
    signal_mask(SIG_UNBLOCK, SIGALRM);
    for (size_t i = 0; i < CRASH_SIGNALS; i++) /* so that a step's own fault comes here */
        signal_mask(SIG_UNBLOCK, crash_signals[i]);
    alarm(REPORT_SECONDS);

    step_run(signal_tell);
    step_run(handler_tell);
    step_run(stack_unwind);
    step_run(stack_tell);

    /* It stays pending until this handler returns, so the core shows the place of the crash. */
    (void)signal(crash_signal, SIG_DFL);
    signal_mask(SIG_BLOCK, crash_signal);
    if (syscall(SYS_rt_tgsigqueueinfo, getpid(), self, crash_signal, info) != 0)
        (void)raise(crash_signal);
    errno = saved_errno;
}

void crash_reports_start(void)
{
    static signal_stack main_stack;
    signal_stack_enter(&main_stack);
    if (readlink("/proc/self/exe", program_path, sizeof program_path - 1) < 0)
        (void)memccpy(program_path, program_invocation_name, 0, sizeof program_path - 1);

    /* The mask keeps SIGPIPE, from a closed stderr, from ending the process instead. */
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < CRASH_SIGNALS; i++) {
        struct sigaction before;
        if (sigaction(crash_signals[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
            (void)sigaction(crash_signals[i], &action, NULL);
    }
}
