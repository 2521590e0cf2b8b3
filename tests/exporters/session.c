// Drives the decoder of tests/decoders.py in a session, and writes the logits of each run.
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static FILE* file;

static void check(model_status status) {
  if (status) fprintf(stderr, "%s\n", model_error()), exit(1);
}

static void resize(model_context* context, int64_t batch, int64_t tokens, int is_first) {
  const int64_t ids[] = {batch, tokens}, empty[] = {batch, 2, 0, 16};
  const int64_t* shapes[MODEL_INPUTS] = {ids};
  for (int n = 1; n < MODEL_INPUTS && is_first; ++n) shapes[n] = empty;
  check(model_resize(context, shapes));
}

static void run(model_context* context, const int64_t* ids) {
  float logits[3 * 600];
  const void* inputs[MODEL_INPUTS] = {ids};
  void* outputs[MODEL_OUTPUTS] = {logits};
  check(model_run(context, inputs, outputs));
  fwrite(logits, 1, model_output(context, 0)->bytes, file);
}

int main(void) {
  const int64_t prompt[] = {1, 2, 3}, seven = 7;
  model_context *first, *second;
  file = fopen("logits", "wb");
  check(model_create(&first, 2));
  for (int n = 1; n < MODEL_INPUTS; ++n) check(model_keep(first, n, n));
  if (model_keep(first, 1, 2) != MODEL_BAD_ARGUMENT || model_trim(first, 1) != MODEL_BAD_ARGUMENT) return 2;
  check(model_last_token(first, 1));
  resize(first, 1, 3, 1);
  run(first, prompt);
  resize(first, 1, 1, 0);
  for (int64_t token = 0; token < 300; ++token) run(first, &token);

  check(model_copy(first, &second));
  check(model_trim(first, 2));
  run(first, &seven);
  resize(second, 1, 1, 0);
  run(second, &seven);
  resize(second, 1, 1, 1);
  run(second, &seven);

  const int64_t rows[] = {2, 0};
  resize(second, 3, 1, 1);
  run(second, prompt);
  if (model_select(second, prompt, 3) != MODEL_BAD_ARGUMENT) return 3;
  check(model_select(second, rows, 2));
  resize(second, 2, 1, 0);
  run(second, prompt);
  model_destroy(first);
  model_destroy(second);
  return fclose(file);
}
