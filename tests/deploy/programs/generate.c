/* Generates text greedily with the deployed model `lm` in the working folder, which has the methods prefill and decode.
 *
 * usage: generate STEPS [BATCH LENGTH]...
 *
 * For each pair it reads the prompts from BATCH-LENGTH.in, writes each step's logits to BATCH-LENGTH.out, and prints
 * the tokens on one line. It resets one instance between the pairs, while a second one runs beside it, and must agree.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lm.h"

typedef SolResult (*Call)(lm_model*, const SolTensor*, SolTensor*, SolMessage*);

static SolMessage message;

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static FILE* open_file(int64_t batch, int64_t length, const char* ending, const char* mode) {
  char path[64];
  snprintf(path, sizeof path, "%lld-%lld.%s", (long long)batch, (long long)length, ending);
  FILE* file = fopen(path, mode);
  require(file != NULL, path);
  return file;
}

/* The caller frees the result's data. */
static SolTensor logits_of(lm_model* model, Call shapes, Call run, const SolTensor* tokens) {
  SolTensor logits;
  require(!shapes(model, tokens, &logits, &message), message.text);
  logits.data = malloc(logits.bytes);
  require(!run(model, tokens, &logits, &message), message.text);
  return logits;
}

/* Puts each row's most likely token into `tokens`, as a batch of length 1. */
static void choose(const SolTensor* logits, SolTensor* tokens) {
  const int64_t words = logits->shape[logits->rank - 1];
  for (int64_t row = 0; row < tokens->shape[0]; ++row) {
    const float* scores = (const float*)logits->data + row * words;
    int64_t best = 0;
    for (int64_t word = 1; word < words; ++word) best = scores[word] > scores[best] ? word : best;
    ((int64_t*)tokens->data)[row] = best;
    printf(" %lld", (long long)best);
  }
  tokens->shape[1] = 1;
}

static void generate(lm_model* model, int steps, int64_t batch, int64_t length) {
  const size_t bytes = batch * length * sizeof(int64_t);
  SolTensor tokens = {malloc(bytes), bytes, SOL_INT64, 2, {batch, length}};
  FILE* prompts = open_file(batch, length, "in", "rb");
  require(fread(tokens.data, 1, bytes, prompts) == bytes, "the prompts are short");
  fclose(prompts);
  FILE* results = open_file(batch, length, "out", "wb");
  lm_model* twin = NULL;
  require(!lm_share(model, &twin, &message), message.text);
  lm_reset(model);
  for (int step = 0; step < steps; ++step) {
    const Call shapes = step == 0 ? lm_prefill_shapes : lm_decode_shapes;
    const Call run = step == 0 ? lm_prefill_run : lm_decode_run;
    const SolTensor logits = logits_of(model, shapes, run, &tokens);
    const SolTensor again = logits_of(twin, shapes, run, &tokens);
    require(memcmp(logits.data, again.data, logits.bytes) == 0, "the two instances differ");
    require(fwrite(logits.data, 1, logits.bytes, results) == logits.bytes, "the logits cannot be written");
    choose(&logits, &tokens);
    free(logits.data);
    free(again.data);
  }
  printf("\n");
  lm_close(twin);
  fclose(results);
  free(tokens.data);
}

int main(int argc, char** argv) {
  lm_model* model = NULL;
  require(!lm_open("lm.safetensors", NULL, &model, &message), message.text);
  for (int i = 2; i + 1 < argc; i += 2)
    generate(model, (int)strtol(argv[1], NULL, 10), strtol(argv[i], NULL, 10), strtol(argv[i + 1], NULL, 10));
  lm_close(model);
  return 0;
}
