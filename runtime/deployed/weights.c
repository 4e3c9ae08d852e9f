// The library holds an exact copy of its weights file's header, so the header is compared and never parsed.
#include "runtime/deployed/weights.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "runtime/executor/failure.h"

// The metadata comes first, and takes less than this.
enum { METADATA_BYTES = 1024, LONGEST_VALUE = 128 };

static int64_t read_at(int file, char* memory, int64_t bytes, int64_t offset) {
  int64_t done = 0;
  while (done < bytes) {
    const ssize_t count = pread(file, memory + done, bytes - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) done += count;
  }
  return done;
}

static SolStatus unreadable(const SolWeights* weights, const SolSink* error) {
  return sol_fail(error, SOL_UNAVAILABLE, "cannot read %s: %s", weights->path, strerror(errno));
}

// Finds a metadata value near the start of a header. It is empty if the key is missing or the value is not one word.
static void find_value(const char* header, int64_t bytes, const char* key, char value[LONGEST_VALUE]) {
  char start[METADATA_BYTES] = "";
  if (bytes > 8) memcpy(start, header + 8, (bytes < METADATA_BYTES ? bytes : METADATA_BYTES) - 8);
  snprintf(value, LONGEST_VALUE, "\"%s\":\"", key);
  const char* found = strstr(start, value);
  found = found ? found + strlen(value) : "";
  const int length = (int)strspn(found, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
  snprintf(value, LONGEST_VALUE, "%.*s", found[length] == '"' ? length : 0, found);
}

// Reports what is wrong with a file whose header does not match.
static SolStatus refuse(const SolWeights* weights, const char* found, int64_t bytes, const SolSink* error) {
  static const char* const KEYS[] = {SOL_MODEL_KEY, SOL_FORMAT_KEY, SOL_CONTENTS_KEY};
  const SolTables* tables = weights->tables;
  const char* name = SOL_ITEMS(tables, char, tables->name);
  const char* path = weights->path;
  if (strncmp(found, "version https://git-lfs", 23) == 0)
    return sol_fail(error, SOL_INVALID, "%s is a Git LFS pointer, and not the weights of %s", path, name);
  for (int i = 0; i < 3; ++i) {
    char ours[LONGEST_VALUE];
    char theirs[LONGEST_VALUE];
    find_value(SOL_ITEMS(tables, char, tables->weights_header), tables->weights_header.count, KEYS[i], ours);
    find_value(found, bytes, KEYS[i], theirs);
    if (!theirs[0])
      return sol_fail(error, SOL_INVALID, "%s is damaged, or is not the weights file that was deployed with %s", path,
                      name);
    if (strcmp(ours, theirs) == 0) continue;
    if (i == 0)
      return sol_fail(error, SOL_INVALID, "%s holds the weights of the model %s, and not of %s", path, theirs, name);
    if (i == 1)
      return sol_fail(error, SOL_INVALID, "%s has format %s, and the library of %s reads %s", path, theirs, name, ours);
    return sol_fail(error, SOL_INVALID, "%s is from another deployment of %s, with other weights", path, name);
  }
  return sol_fail(error, SOL_INVALID, "%s is damaged: its list of tensors is not that of %s", path, name);
}

static SolStatus check(const SolWeights* weights, const SolSink* error) {
  const SolTables* tables = weights->tables;
  const int64_t known = tables->weights_header.count;
  char* found = calloc(known + METADATA_BYTES + 1, 1);
  if (!found) return sol_out_of_memory(error);
  const int64_t bytes = read_at(weights->file, found, known + METADATA_BYTES, 0);
  const bool same =
      bytes >= 0 && memcmp(found, SOL_ITEMS(tables, char, tables->weights_header), bytes < known ? bytes : known) == 0;
  const SolStatus status = bytes < 0 ? unreadable(weights, error)
                           : same    ? SOL_OK
                                     : refuse(weights, found, bytes, error);
  free(found);
  SOL_TRY(status);
  const long long length = lseek(weights->file, 0, SEEK_END);
  if (length == tables->weights_bytes) return SOL_OK;
  return sol_fail(error, SOL_INVALID, "%s is %s: it has %lld bytes in place of %lld", weights->path,
                  length < tables->weights_bytes ? "cut short" : "damaged", length, (long long)tables->weights_bytes);
}

SolStatus sol_weights_open(SolWeights* weights, const SolTables* tables, const char* path, const SolSink* error) {
  *weights = (SolWeights){tables, path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  if (weights->file < 0) return unreadable(weights, error);
  const SolStatus status = check(weights, error);
  if (status != SOL_OK) sol_weights_close(weights);
  return status;
}

void sol_weights_close(SolWeights* weights) { close(weights->file); }

SolStatus sol_weights_read(const SolWeights* weights, int64_t number, void* memory, const SolSink* error) {
  const SolTables* tables = weights->tables;
  const SolWeightRow* weight = SOL_ITEMS(tables, SolWeightRow, tables->weights) + number;
  const int64_t bytes = read_at(weights->file, memory, weight->bytes, weight->offset);
  if (bytes < 0) return unreadable(weights, error);
  if (XXH3_64bits(memory, bytes) == weight->checksum) return SOL_OK;
  return sol_fail(error, SOL_INVALID, "%s is damaged: the tensor \"%s\" fails its checksum", weights->path,
                  SOL_ITEMS(tables, char, weight->name));
}
