// Uses the libraries `image` and `text` at once, from several threads, and wrongly in each way that they must refuse.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "image.h"
#include "text.h"

enum { CALLERS = 3, TURNS = 20, LONGEST = 40 };

static char* contents(const char* path, size_t bytes) {
  FILE* file = fopen(path, "rb");
  char* data = malloc(bytes);
  assert(file && fread(data, 1, bytes, file) == bytes);
  fclose(file);
  return data;
}

static void* serve(void* threads) {
  image_context* image;
  text_context* text;
  assert(!image_create(&image, (int)(size_t)threads) && !text_create(&text, (int)(size_t)threads));
  size_t bytes = image_output(image, 0)->bytes;
  char *pixels = contents("pixels", image_input(image, 0)->bytes), *scores = contents("scores", bytes);
  char *ids = contents("ids", LONGEST * sizeof(int64_t)), *result = malloc(bytes + 1);
  for (int turn = 1; turn <= TURNS; ++turn) {
    assert(!image_run(image, (const void*[]){pixels}, (void*[]){result + 1}) && !memcmp(result + 1, scores, bytes));
    assert(!text_resize(text, (const int64_t*[]){(int64_t[]){1, turn * LONGEST / TURNS}}));
    const text_tensor* output = text_output(text, 0);
    char* states = malloc(output->bytes);
    assert(output->shape[1] == turn * LONGEST / TURNS && !text_run(text, (const void*[]){ids}, (void*[]){states}));
    char* expected = contents("states", output->bytes);
    assert(turn < TURNS || !memcmp(states, expected, output->bytes));
    free(states), free(expected);
  }
  free(pixels), free(scores), free(ids), free(result);
  image_destroy(image), text_destroy(text);
  return NULL;
}

static void misuse(void) {
  text_context* text;
  int64_t ids[] = {49, 50};
  float states[64] = {7};
  const void* inputs[] = {ids};
  void* outputs[] = {states};
  assert(text_create(&text, -1) == TEXT_BAD_ARGUMENT && !text);
  assert(!text_create(&text, 0));
  const text_tensor* input = text_input(text, 0);
  assert(!strcmp(input->dtype, "int64") && input->rank == 2 && input->shape[1] == -1 && !input->bytes);
  assert(!text_input(text, TEXT_INPUTS) && !text_output(text, -1));
  assert(text_run(text, inputs, outputs) == TEXT_BAD_SHAPE && strstr(text_error(), "text_resize"));
  assert(text_resize(text, NULL) == TEXT_BAD_ARGUMENT);
  assert(text_resize(text, (const int64_t*[]){(int64_t[]){1, -2}}) == TEXT_BAD_SHAPE);
  assert(text_resize(text, (const int64_t*[]){(int64_t[]){INT64_MAX, INT64_MAX}}) == TEXT_BAD_SHAPE);
  assert(text_resize(text, (const int64_t*[]){(int64_t[]){1LL << 44, 1}}) == TEXT_NO_MEMORY);
  assert(text_run(text, inputs, outputs) == TEXT_BAD_SHAPE);
  assert(!text_resize(text, (const int64_t*[]){(int64_t[]){1, 2}}));
  assert(text_run(text, inputs, (void*[]){NULL}) == TEXT_BAD_ARGUMENT);
  assert(text_run(text, inputs, outputs) == TEXT_BAD_INDEX && strstr(text_error(), "has the index ") && states[0] == 7);
  ids[1] = 0;
  assert(!text_run(text, inputs, outputs) && states[0] != 7);
  text_destroy(text), text_destroy(NULL);

  image_context* image;
  assert(!image_create(&image, 1));
  assert(image_resize(image, (const int64_t*[]){(int64_t[]){1, 3, 5, 5}}) == IMAGE_BAD_SHAPE);
  assert(strstr(image_error(), "is 5, but must be 24"));
  image_destroy(image);
}

int main(void) {
  pthread_t callers[CALLERS];
  for (size_t n = 0; n < CALLERS; ++n) assert(!pthread_create(&callers[n], NULL, serve, (void*)n));
  misuse();
  for (int n = 0; n < CALLERS; ++n) pthread_join(callers[n], NULL);
  return 0;
}
