// usage: sequence BATCH LENGTH. Runs the model "net" on the floats in sequence.in, and prints its result.
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

enum { MOST_FLOATS = 4096 };

int main(int count, char** words) {
  static float sequence[MOST_FLOATS];
  static float result[MOST_FLOATS];
  FILE* file = fopen("sequence.in", "rb");
  if (!file) return 2;
  const size_t floats = fread(sequence, sizeof *sequence, MOST_FLOATS, file);
  if (fclose(file) != 0 || count != 3) return 2;

  SolTensor input;
  net_example(&input);
  input.shape[0] = strtol(words[1], NULL, 10);
  input.shape[1] = strtol(words[2], NULL, 10);
  input.data = sequence;
  input.bytes = floats * sizeof *sequence;
  SolTensor output = {.data = result, .bytes = sizeof result};
  net_model* model = NULL;
  SolMessage message;
  if (net_open("net.safetensors", NULL, &model, &message) || net_run(model, &input, &output, &message)) {
    puts(message.text);
    return 1;
  }
  for (int64_t i = 0; i < output.shape[0] * output.shape[1]; ++i) printf("%.9g\n", result[i]);
  net_close(model);
  return 0;
}
