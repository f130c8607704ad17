/* What a process of covey_main() writes to stderr when it crashes. */
#pragma once

/*
 * On the main thread: catches those of SIGSEGV, SIGBUS, SIGFPE, SIGILL and SIGABRT that nobody else
 * has. After the report the process dies by the same signal, with the same core.
 */
void crash_reports_start(void);
