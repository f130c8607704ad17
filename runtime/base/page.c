#include "base/page.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Futex calls touch a word without changing it: WAKE_OP adds 0, and CMP_REQUEUE only reads. */
bool page_allows(const char *byte, bool store)
{
    uintptr_t word = (uintptr_t)byte / sizeof(uint32_t) * sizeof(uint32_t);
    long result = store ? syscall(SYS_futex, word, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                                  FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0))
                        : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, word, 0);
    return result >= 0 || errno != EFAULT;
}
