/* Which of a directory's files a load takes. */
#include "tests/tensors/fixture.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

TENSOR_SUITE(directory);

#define INDEX "model.safetensors.index.json"
#define DIFFUSERS "diffusion_pytorch_model.safetensors"

static const char *folder;

static const char *inside(const char *name)
{
    return test_format("%s/%s", folder, name);
}

static void write_text(const char *name, const char *text)
{
    test_write_file(inside(name), text, strlen(text));
}

/* "a1b2" is the scalars a = '1' and b = '2'. */
static void write_tensors(const char *name, const char *contents)
{
    covey_block blocks[4] = {0};
    size_t count = strlen(contents) / 2;
    for (size_t i = 0; i < count; i++)
        blocks[i].name = test_format("%c", contents[2 * i]);
    covey_tensors *tensors = set_of(blocks, count);
    for (size_t i = 0; i < count; i++)
        assert_ok(covey_tensors_put(tensors, i, &contents[2 * i + 1], 1));
    assert_ok(covey_tensors_save(tensors, inside(name)));
    covey_tensors_release(tensors);
}

/* In the notation of write_tensors(), or else the error. */
static const char *loaded(void)
{
    covey_tensors *tensors;
    if (covey_tensors_load(transport, folder, NULL, &tensors) != COVEY_OK)
        return covey_error();
    const char *contents = "";
    for (size_t i = 0; i < covey_tensors_count(tensors); i++) {
        const covey_block *block = covey_tensors_block(tensors, i);
        contents = test_format("%s%s%c", contents, block->name, *(char *)block->data);
    }
    covey_tensors_release(tensors);
    return contents;
}

Test(directory, gives_the_file_that_transformers_prefers)
{
    folder = test_directory();
    write_tensors("model.fp16.safetensors", "w0");
    assert_contains(loaded(), "such as model.fp16.safetensors");
    write_text("torn.safetensors", "stale");
    write_tensors("adapter_model.safetensors", "w1");
    cr_assert_str_eq(loaded(), "w1");
    write_tensors(DIFFUSERS, "w2");
    cr_assert_str_eq(loaded(), "w2");
    write_text("pytorch_model.bin", "PK");
    assert_contains(loaded(), "transformers would load pytorch_model.bin");
    write_tensors("part.safetensors", "w3");
    write_text(INDEX, "{\"weight_map\": {\"w\": \"part.safetensors\"}}");
    cr_assert_str_eq(loaded(), "w3");
    assert_true(symlink("gone", inside("model.safetensors")) == 0);
    cr_assert_str_eq(loaded(), "w3");
    write_tensors("model.safetensors", "w4");
    cr_assert_str_eq(loaded(), "w4");
    write_text("config.json", "{\"transformers_weights\": \"model.fp16.safetensors\"}");
    cr_assert_str_eq(loaded(), "w0");
}

Test(directory, follows_only_the_configurations_own_choice_of_file)
{
    static const char *const cases[][2] = {
        {"not JSON", "w1"},
        {"{\"transformers_weights\": null}", "w1"},
        {"{\"text\": {\"transformers_weights\": \"sub/w.safetensors\"}}", "w1"},
        {"\xef\xbb\xbf{\"limit\": [0.0, Infinity], \"s\": \"}\\\",\",\r\n"
         "\"transformers_weights\": \"sub/w.safetensors\"}\r\n",
         "w2"},
        {"{\"transformers_weights\": \"sub/w.safetensors.index.json\"}", "w2"},
        {"{\"transformers_weights\": \"gone.safetensors\"}", "gone.safetensors: cannot open"},
        {"{\"transformers_weights\": \"sub/../../w.safetensors\"}", "is outside"},
        {"{\"transformers_weights\": \"adapter_model.bin\"}", "not a safetensors file"},
        {"{\"transformers_weights\": \"sub/w.safetensors\"", "config.json: the JSON needs"},
    };
    folder = test_directory();
    assert_true(mkdir(inside("sub"), 0700) == 0);
    write_tensors("model.safetensors", "w1");
    write_tensors("sub/w.safetensors", "w2");
    write_text("sub/w.safetensors.index.json", "{\"weight_map\": {\"w\": \"w.safetensors\"}}");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text("config.json", cases[i][0]);
        if (*cases[i][1] == 'w')
            cr_assert_str_eq(loaded(), cases[i][1], "%s", cases[i][0]);
        else
            assert_contains(loaded(), cases[i][1]);
    }
}

Test(directory, refuses_an_unclear_choice)
{
    folder = test_directory();
    write_tensors("adapter_model.safetensors", "w1");
    write_text("adapter_config.json", "{}");
    cr_assert_str_eq(loaded(), "w1");
    write_tensors("model.safetensors", "w2");
    assert_contains(loaded(), "apply the adapter of adapter_config.json to model.safetensors");

    folder = test_directory();
    write_tensors("part.safetensors", "w1");
    write_text(DIFFUSERS ".index.json", "{\"weight_map\": {\"w\": \"part.safetensors\"}}");
    cr_assert_str_eq(loaded(), "w1");
    write_tensors(DIFFUSERS, "w2");
    assert_contains(loaded(), "both " DIFFUSERS ".index.json and " DIFFUSERS);
}

Test(directory, gives_all_that_the_files_of_an_index_hold)
{
    folder = test_directory();
    write_text(INDEX, "\xef\xbb\xbf{\"weight_map\": {\"b\": \"2\",\r\n\"a\": \"1\"}}\r\n");
    write_tensors("1", "a1b0x1");
    write_tensors("2", "b2x2y2");
    cr_assert_str_eq(loaded(), "a1b2x2y2");
    write_tensors("2", "a1b2");
    cr_assert_str_eq(loaded(), "a1b2x1");
    write_tensors("2", "a0b2");
    assert_contains(loaded(), "\"a\" in 1, but transformers would load the different one in 2");
}

Test(directory, may_be_a_snapshot_of_links_with_subfolders)
{
    const char *cache = folder = test_directory();
    write_tensors("blob1", "a1");
    write_tensors("blob2", "b2");
    write_text("blob3",
               "{\"weight_map\": {\"a\": \"1.safetensors\", \"b\": \"sub/2.safetensors\"}}");
    folder = test_format("%s/snapshot", cache);
    assert_true(mkdir(folder, 0700) == 0 && mkdir(inside("sub"), 0700) == 0);
    assert_true(symlink("../blob1", inside("1.safetensors")) == 0);
    assert_true(symlink("../../blob2", inside("sub/2.safetensors")) == 0);
    assert_true(symlink("../blob3", inside(INDEX)) == 0);
    cr_assert_str_eq(loaded(), "a1b2");
}
