/* Calls the deployed model `first` wrongly, and in a forked child. Prints each result and message. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"

static SolMessage message;

static void show(SolResult result) { printf("%d %s\n", (int)result, message.text); }

int main(void) {
  first_model* model = NULL;
  SolTensor input;
  SolTensor output;
  first_example(&input);
  show(first_run(model, &input, &output, &message));
  show(first_open(NULL, NULL, &model, &message));
  show(first_open("first.safetensors", &(SolOpenOptions){0}, &model, &message));
  show(first_open("first.safetensors", NULL, &model, &message));
  first_shapes(model, &input, &output, NULL);
  output.data = malloc(output.bytes);
  show(first_run(model, &input, &output, &message));
  input.data = calloc(input.bytes, 1);
  --output.bytes;
  show(first_run(model, &input, &output, &message));
  ++output.bytes;
  show(first_run(model, &input, &output, &message));

  fflush(stdout);
  int status = -1;
  if (fork() == 0) _exit(first_run(model, &input, &output, NULL));
  wait(&status);
  printf("child %d\n", status);

  input.shape[0] = INT64_MAX;
  show(first_run(model, &input, &output, &message));
  input.rank = 99;
  input.dtype = -1;
  printf("%d\n", (int)first_run(model, &input, &output, &message));
  first_close(model);
  first_close(NULL);
  free(input.data);
  free(output.data);
  return 0;
}
