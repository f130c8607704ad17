#include "tests/support/support.h"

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
