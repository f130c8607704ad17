/*
 * A directory gives the files that transformers' from_pretrained() would read. Where that is
 * nothing that Covey can read, or the directory holds a second candidate, the load is refused.
 */
#include "rdma/tensors/resolve.h"

#include "base/status.h"
#include "rdma/tensors/json.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/shard.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONFIG_KEY "transformers_weights"
#define DIFFUSERS_FILE "diffusion_pytorch_model.safetensors"
#define DIFFUSERS_INDEX "diffusion_pytorch_model.safetensors.index.json"
#define ADAPTER_FILE "adapter_model.safetensors"

/* ---- Paths ---- */

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

bool path_is_index(const char *path)
{
    return ends_with(path, ".json");
}

covey_status path_join(const char *directory, const char *name, char path[PATH_MAX])
{
    const char *slash = !*directory || ends_with(directory, "/") ? "" : "/";
    if (snprintf(path, PATH_MAX, "%s%s%s", directory, slash, name) >= PATH_MAX)
        return fail(COVEY_LIMIT, "the path of \"%s\" is too long", NAME_TEXT(name));
    return COVEY_OK;
}

/* For a name from a file. Only its text is judged: a hub's snapshot is all links that lead out. */
static covey_status check_inside(const char *name)
{
    if (*name == '/' || strncmp(name, "../", 3) == 0 || strstr(name, "/../"))
        return fail(COVEY_CORRUPT, "\"%s\" is outside the checkpoint's directory", NAME_TEXT(name));
    return COVEY_OK;
}

/* A link that leads nowhere is no file, to transformers too. */
static bool has_file(const char *directory, const char *name)
{
    char path[PATH_MAX];
    struct stat seen;
    if (path_join(directory, name, path) != COVEY_OK)
        return false;
    /* After any other error, opening the file will tell what is wrong. */
    return stat(path, &seen) == 0 ? S_ISREG(seen.st_mode) : errno != ENOENT;
}

/* Reads the members of a JSON file, unless `word` is nowhere in it. */
static covey_status read_json_file(const char *path, const char *word, json_member_fn *member,
                                   void *arg)
{
    struct stat seen;
    int fd;
    COVEY_TRY(file_open(path, &seen, &fd));
    size_t length = (size_t)seen.st_size;
    char *text = length > HEADER_MOST_BYTES ? NULL : calloc(length + 3, 1);
    covey_status status = text ? file_read(fd, text, length, 0)
                          : length > HEADER_MOST_BYTES
                              ? fail(COVEY_LIMIT, "it may have at most %d bytes", HEADER_MOST_BYTES)
                              : fail_no_memory();
    close(fd);
    if (text && status == COVEY_OK && memmem(text, length, word, strlen(word))) {
        size_t mark = memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
        status = memchr(text, 0, length < 4 ? length : 4)
                     ? fail(COVEY_CORRUPT, "it is not UTF-8 text: save it as that")
                     : json_read_document(text + mark, length - mark, member, arg);
    }
    free(text);
    return status;
}

/* ---- Indexes: JSON whose "weight_map" gives each tensor's file ---- */

static covey_status on_weight(json_reader *reader, const char *name, void *map)
{
    return json_read_string(reader, name, map, TENSORS_MOST);
}

static covey_status on_index_member(json_reader *reader, const char *key, void *map)
{
    if (strcmp(key, "weight_map") != 0)
        return json_skip_value(reader);
    return blame_file("weight_map", json_read_members(reader, on_weight, map));
}

/*
 * transformers takes every tensor of the index's files, and of two with one name that of the file
 * which sorts last, whatever the map says. So does this, unless the map means other values.
 */
static covey_status choose_copy(const checkpoint_entry *copies, size_t count, const char *home,
                                size_t directory_length, checkpoint_entry *chosen)
{
    const checkpoint_entry *last = copies, *mapped = NULL;
    for (const checkpoint_entry *copy = copies; copy < copies + count; copy++) {
        if (strcmp(copy->file->path, last->file->path) > 0)
            last = copy;
        if (home && strcmp(copy->file->path + directory_length, home) == 0)
            mapped = copy;
    }
    if (home && !mapped)
        return fail(COVEY_CORRUPT, "tensor \"%s\" is not in %s, where the index puts it",
                    NAME_TEXT(copies->name), NAME_TEXT(home));
    bool agree = true;
    if (mapped && mapped != last)
        COVEY_TRY(entries_agree(mapped, last, &agree));
    if (!agree)
        return fail(COVEY_CORRUPT,
                    "it puts tensor \"%s\" in %s, but transformers would load the different one in "
                    "%s: take the stale one out of its file",
                    NAME_TEXT(last->name), NAME_TEXT(home), FILE_TEXT(last->file));
    *chosen = *last;
    return COVEY_OK;
}

static covey_status choose_copies(checkpoint *source, json_t *map, size_t directory_length)
{
    checkpoint_sort(source);
    const char *name;
    json_t *file;
    size_t kept = 0, count;
    json_object_foreach(map, name, file)
    {
        if (!checkpoint_find(source, name, &count))
            return fail(COVEY_CORRUPT, "tensor \"%s\" is not in %s, where the index puts it",
                        NAME_TEXT(name), NAME_TEXT(json_string_value(file)));
    }
    for (size_t i = 0; i < source->entries.count; i += count) {
        const checkpoint_entry *copies = &source->entries.items[i];
        for (count = 1;
             i + count < source->entries.count && !strcmp(copies[count].name, copies->name);)
            count++;
        COVEY_TRY(choose_copy(copies, count, json_string_value(json_object_get(map, copies->name)),
                              directory_length, &source->entries.items[kept++]));
    }
    source->entries.count = kept;
    return COVEY_OK;
}

static covey_status add_mapped(checkpoint *source, const char *index, json_t *map, json_t *added)
{
    COVEY_TRY(read_json_file(index, "", on_index_member, map));
    if (!json_object_size(map))
        return fail(COVEY_CORRUPT, "the index has no weight_map, or an empty one");
    char directory[PATH_MAX], path[PATH_MAX];
    const char *slash = strrchr(index, '/'), *tensor;
    (void)snprintf(directory, sizeof directory, "%.*s", slash ? (int)(slash + 1 - index) : 0,
                   index);
    json_t *file;
    json_object_foreach(map, tensor, file)
    {
        const char *name = json_string_value(file);
        if (json_object_get(added, name))
            continue;
        if (json_object_set(added, name, file) != 0)
            return fail_no_memory();
        COVEY_TRY(check_inside(name));
        COVEY_TRY(path_join(directory, name, path));
        COVEY_TRY(checkpoint_add(source, path));
        if (source->has_shards)
            return fail(COVEY_INVALID,
                        "%s is a rank's shard, which no index can describe: remove the index, and "
                        "load the directory",
                        NAME_TEXT(name));
    }
    return choose_copies(source, map, strlen(directory));
}

static covey_status add_path(checkpoint *source, const char *path)
{
    if (!path_is_index(path)) {
        COVEY_TRY(checkpoint_add(source, path));
        return blame_file(path, shards_join(source));
    }
    json_t *map = json_object(), *added = json_object();
    covey_status status = map && added ? add_mapped(source, path, map, added) : fail_no_memory();
    json_decref(map);
    json_decref(added);
    return blame_file(path, status);
}

/* ---- A directory's model ---- */

/* The rest is not parsed: Python writes what strict JSON lacks, such as Infinity. */
static covey_status on_config_member(json_reader *reader, const char *key, void *name)
{
    if (strcmp(key, CONFIG_KEY) != 0 || json_peek(reader) == 'n')
        return json_skip_value(reader);
    json_t *value;
    COVEY_TRY(json_read_value(reader, &value));
    (void)snprintf(name, PATH_MAX, "%s", json_is_string(value) ? json_string_value(value) : "");
    json_decref(value);
    if (!ends_with(name, ".safetensors") && !ends_with(name, ".safetensors.index.json"))
        return fail(COVEY_INVALID, CONFIG_KEY " is \"%s\", not a safetensors file or index",
                    NAME_TEXT(name));
    return check_inside(name);
}

/* Leaves `name` empty if the directory has none of the usual names. */
static covey_status choose_model(const char *directory, char name[PATH_MAX])
{
    static const char *const usual[] = {"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json",
                                        DIFFUSERS_INDEX,     DIFFUSERS_FILE,
                                        ADAPTER_FILE};
    char config[PATH_MAX];
    *name = '\0';
    COVEY_TRY(path_join(directory, "config.json", config));
    if (has_file(directory, "config.json"))
        COVEY_TRY(
            blame_file("config.json", read_json_file(config, CONFIG_KEY, on_config_member, name)));
    for (size_t i = 0; !*name && i < sizeof usual / sizeof *usual; i++)
        if (has_file(directory, usual[i]))
            (void)snprintf(name, PATH_MAX, "%s", usual[i]);
    return COVEY_OK;
}

static covey_status refuse_choice(const char *first, const char *kind, const char *second)
{
    return fail(COVEY_INVALID,
                "it holds both %s and %s%s: remove the stale one, or give the path of a file",
                NAME_TEXT(first), kind, NAME_TEXT(second));
}

static covey_status check_model(const char *directory, const char *name)
{
    if (!strstr(name, ".safetensors"))
        return fail(COVEY_INVALID,
                    "transformers would load %s, which Covey cannot read: convert it to "
                    "model.safetensors, or give the path of a safetensors file",
                    name);
    if (strcmp(name, DIFFUSERS_INDEX) == 0 && has_file(directory, DIFFUSERS_FILE))
        return refuse_choice(name, "", DIFFUSERS_FILE);
    if (strcmp(name, ADAPTER_FILE) != 0 && has_file(directory, "adapter_config.json") &&
        (has_file(directory, ADAPTER_FILE) || has_file(directory, "adapter_model.bin")))
        return fail(COVEY_INVALID,
                    "transformers would apply the adapter of adapter_config.json to %s: give the "
                    "path of the file that you mean",
                    NAME_TEXT(name));
    return COVEY_OK;
}

/* ---- A directory's shards ---- */

typedef struct {
    const char *path;
    struct dirent **files; /* its safetensors files, in order of name */
    int count;
} listing;

static int is_safetensors(const struct dirent *entry)
{
    return *entry->d_name != '.' && ends_with(entry->d_name, ".safetensors");
}

/* NULL if there is none. A damaged file is passed over: it may be a stale one that nobody needs. */
static covey_status find_shard(const listing *directory, const char **name)
{
    *name = NULL;
    for (int i = 0; i < directory->count && !*name; i++) {
        char path[PATH_MAX];
        checkpoint trial = {0};
        if (!has_file(directory->path, directory->files[i]->d_name))
            continue;
        COVEY_TRY(path_join(directory->path, directory->files[i]->d_name, path));
        covey_status status = checkpoint_add(&trial, path);
        *name = trial.has_shards ? directory->files[i]->d_name : NULL;
        checkpoint_close(&trial);
        if (status != COVEY_OK && status != COVEY_CORRUPT && !*name)
            return status;
    }
    return COVEY_OK;
}

/* Plain files count too: a rank may hold only whole tensors. */
static covey_status add_shards(checkpoint *source, const listing *directory)
{
    source->of_mesh = true;
    for (int i = 0; i < directory->count; i++) {
        char path[PATH_MAX];
        COVEY_TRY(path_join(directory->path, directory->files[i]->d_name, path));
        COVEY_TRY(checkpoint_add(source, path));
    }
    return blame_file(directory->path, shards_join(source));
}

static covey_status refuse_directory(const listing *directory)
{
    if (!directory->count)
        return fail(
            COVEY_NOT_FOUND,
            "the directory has no model.safetensors, nor any other safetensors file: if the "
            "model is in a subfolder, give that");
    /* The file that was meant may be the one that find_shard() passed over. */
    char path[PATH_MAX];
    checkpoint trial = {0};
    COVEY_TRY(path_join(directory->path, directory->files[0]->d_name, path));
    covey_status status = checkpoint_add(&trial, path);
    checkpoint_close(&trial);
    COVEY_TRY(status);
    return fail(COVEY_NOT_FOUND,
                "the directory has no model.safetensors, index or shards: give the path of a file, "
                "such as %s, or have each rank call covey_tensors_save_shard()",
                NAME_TEXT(directory->files[0]->d_name));
}

static covey_status add_listed(checkpoint *source, const listing *directory)
{
    char model[PATH_MAX], path[PATH_MAX];
    const char *shard;
    COVEY_TRY(blame_file(directory->path, choose_model(directory->path, model)));
    COVEY_TRY(find_shard(directory, &shard));
    if (shard && *model && strcmp(shard, model) != 0)
        return blame_file(directory->path, refuse_choice(model, "the shard ", shard));
    if (shard)
        return add_shards(source, directory);
    if (!*model)
        return blame_file(directory->path, refuse_directory(directory));
    COVEY_TRY(blame_file(directory->path, check_model(directory->path, model)));
    COVEY_TRY(path_join(directory->path, model, path));
    /* config.json may name a shard in a subfolder, which must not pass for the model. */
    COVEY_TRY(add_path(source, path));
    source->of_mesh = source->has_shards;
    return source->of_mesh ? blame_file(path, shards_join(source)) : COVEY_OK;
}

covey_status checkpoint_open(const char *path, checkpoint *source)
{
    if (!path)
        return fail(COVEY_INVALID, "the checkpoint's path is NULL");
    struct stat seen;
    if (stat(path, &seen) != 0 || !S_ISDIR(seen.st_mode))
        return add_path(source, path);
    listing directory = {.path = path};
    if ((directory.count = scandir(path, &directory.files, is_safetensors, alphasort)) < 0)
        return blame_file(path, fail_errno(errno, "cannot list the directory"));
    covey_status status = add_listed(source, &directory);
    for (int i = 0; i < directory.count; i++)
        free(directory.files[i]);
    free(directory.files);
    return status;
}
