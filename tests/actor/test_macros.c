#include "tests/support/support.h"

#include <string.h>

static test_program *compile(const char *definition)
{
    return program_run(ARGS("cc", "-std=c11", "-fsyntax-only", definition,
                            "-I" SOURCE_ROOT "/include", "-I" BUILD_ROOT "/proto",
                            SOURCE_ROOT "/tests/actor/wrong_handler.c"));
}

Test(macros, refuse_a_handler_for_the_wrong_message)
{
    assert_exits(compile("-DRIGHT"), 0);
    test_program *wrong = compile("-DWRONG");
    assert_exits(wrong, 1);
    assert_contains(wrong->err, "on_ref must take (covey_ctx *, int *, const Covey__Ref *)");
}

Test(macros, an_ignored_send_draws_a_warning_unless_it_is_cast_to_void)
{
    const char *dialects[] = {"-std=c11", "-std=gnu11", "-std=c2x"};
    for (size_t i = 0; i < 2 * sizeof dialects / sizeof *dialects; i++) {
        bool ignores = i % 2;
        test_program *compiler =
            program_run(ARGS("cc", dialects[i / 2], "-pedantic", "-S", "-o/dev/null",
                             ignores ? "-DUSE=" : "-DUSE=(void)", "-I" SOURCE_ROOT "/include",
                             "-I" BUILD_ROOT "/proto", SOURCE_ROOT "/tests/actor/ignored_send.c"));
        assert_exits(compiler, 0);
        cr_assert_eq(!!strstr(compiler->err, "ignored_send.c:12:"), ignores, "%s", compiler->err);
        cr_assert_eq(!!strstr(compiler->err, "ignored_send.c:13:"), ignores, "%s", compiler->err);
        cr_assert_null(strstr(compiler->err, "ISO C does not support"), "%s", compiler->err);
    }
}
