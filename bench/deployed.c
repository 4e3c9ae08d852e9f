/* Runs the deployed model `first` once for each line of its input, and answers with a line. Its arguments are the
 * weights file and a file with each input's bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "first.h"

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

int main(int argc, char** argv) {
  static SolMessage message;
  static SolTensor inputs[first_INPUTS];
  static SolTensor outputs[first_OUTPUTS];
  first_model* model = NULL;
  require(argc == 2 + first_INPUTS, "usage: deployed WEIGHTS INPUT...");
  require(!first_open(argv[1], NULL, &model, &message), message.text);
  first_example(inputs);
  for (int i = 0; i < first_INPUTS; ++i) {
    FILE* file = fopen(argv[2 + i], "rb");
    inputs[i].data = malloc(inputs[i].bytes);
    require(file && fread(inputs[i].data, 1, inputs[i].bytes, file) == inputs[i].bytes, argv[2 + i]);
    fclose(file);
  }
  require(!first_shapes(model, inputs, outputs, &message), message.text);
  for (int i = 0; i < first_OUTPUTS; ++i) outputs[i].data = malloc(outputs[i].bytes);
  while (getchar() != EOF) {
    require(!first_run(model, inputs, outputs, &message), message.text);
    puts("");
    fflush(stdout);
  }
  first_close(model);
  return 0;
}
