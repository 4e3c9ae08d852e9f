/* Runs net on inputs like those that it was deployed with. In this folder:
 *
 *   cc net_example.c -o net_example -L. -lnet -Wl,-rpath,'$ORIGIN' -pthread -ldl
 *   ./net_example net.safetensors [INPUT...]
 *
 * Each INPUT is a file with one tensor's raw bytes. The others are zeros.
 */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static void quit(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static void allocate(SolTensor* tensor) {
  tensor->data = calloc(tensor->bytes + 1, 1);
  if (!tensor->data) quit("a tensor", "out of memory");
}

int main(int argc, char** argv) {
  SolMessage message;
  SolTensor inputs[net_INPUTS + 1];
  SolTensor outputs[net_OUTPUTS];
  net_model* model = NULL;
  if (net_open(argc > 1 ? argv[1] : "net.safetensors", NULL, &model, &message)) quit("open", message.text);

  net_example(inputs);
  for (int i = 0; i < net_INPUTS; ++i) {
    allocate(&inputs[i]);
    if (i + 2 >= argc) continue;
    FILE* file = fopen(argv[i + 2], "rb");
    if (!file || fread(inputs[i].data, 1, inputs[i].bytes, file) != inputs[i].bytes)
      quit(argv[i + 2], "missing or short");
    fclose(file);
  }
  if (net_shapes(model, inputs, outputs, &message)) quit("shapes", message.text);
  for (int i = 0; i < net_OUTPUTS; ++i) allocate(&outputs[i]);
  if (net_run(model, inputs, outputs, &message)) quit("run", message.text);

  printf("%s\n", net_target(model));
  for (int i = 0; i < net_OUTPUTS; ++i) {
    printf("output %d [", i);
    for (int axis = 0; axis < outputs[i].rank; ++axis)
      printf("%s%lld", axis ? ", " : "", (long long)outputs[i].shape[axis]);
    printf("]");
    for (size_t k = 0; outputs[i].dtype == SOL_FLOAT32 && k < 4 && k < outputs[i].bytes / sizeof(float); ++k)
      printf(" %g", ((const float*)outputs[i].data)[k]);
    printf("\n");
    free(outputs[i].data);
  }
  for (int i = 0; i < net_INPUTS; ++i) free(inputs[i].data);
  net_close(model);
  return 0;
}
