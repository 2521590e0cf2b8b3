// Runs the model once, on files of raw tensors.
//
//   cc example.c -L. -lmodel -Wl,-rpath,'$ORIGIN' -o example
//   ./example [-t THREADS] IN... OUT...
//
// An input's size gives its one open dimension. If it has more, write its shape after the file: ids.bin:1x128
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void require(int holds, const char* subject, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", subject, problem ? problem : strerror(errno));
  exit(1);
}

static void check(model_status status) { require(status == MODEL_OK, "error", model_error()); }

static void describe(FILE* stream, const char* role, const model_tensor* tensor) {
  fprintf(stream, "%s %s: %s [", role, tensor->name, tensor->dtype);
  for (int axis = 0; axis < tensor->rank; ++axis) fprintf(stream, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  fprintf(stream, "]\n");
}

// A byte more, since an empty tensor too needs an address.
static void* grow(void* data, size_t bytes) {
  require((data = realloc(data, bytes + 1)) != NULL, "error", "out of memory");
  return data;
}

static void* read_file(const char* path, size_t* bytes) {
  FILE* file = fopen(path, "rb");
  char* data = NULL;
  require(file != NULL, path, NULL);
  *bytes = 0;
  for (size_t room = 4096; !feof(file); room *= 2) {
    data = (char*)grow(data, room);
    *bytes += fread(data + *bytes, 1, room - *bytes, file);
    require(!ferror(file), path, NULL);
  }
  fclose(file);
  return data;
}

static void* read_input(char* path, const model_tensor* tensor, int64_t* shape, size_t* bytes) {
  char* given = strrchr(path, ':');
  if (given && given[1] && !given[1 + strspn(given + 1, "0123456789x,")]) {
    int rank = 0;
    *given = 0;
    for (char* size = strtok(given + 1, "x,"); size; size = strtok(NULL, "x,"), ++rank)
      if (rank < tensor->rank) shape[rank] = strtoll(size, NULL, 10);
    require(rank == tensor->rank, path, "the input has another number of dimensions");
    return read_file(path, bytes);
  }
  void* data = read_file(path, bytes);
  size_t slice = tensor->element_bytes;
  int open = -1;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    require(tensor->shape[axis] >= 0 || open < 0, path, "several dimensions are open, so write FILE:SHAPE");
    if ((shape[axis] = tensor->shape[axis]) < 0) open = axis;
    else slice *= (size_t)shape[axis];
  }
  if (open >= 0) shape[open] = slice ? (int64_t)(*bytes / slice) : 0;
  return data;
}

int main(int count, char** arguments) {
  const int has_threads = count > 2 && !strcmp(arguments[1], "-t");
  char** paths = arguments + 1 + 2 * has_threads;
  model_context* context;
  check(model_create(&context, has_threads ? atoi(arguments[2]) : 0));
  if (arguments + count - paths != MODEL_INPUTS + MODEL_OUTPUTS) {
    fprintf(stderr, "usage: %s [-t THREADS] IN... OUT...\n", arguments[0]);
    for (int n = 0; n < MODEL_INPUTS; ++n) describe(stderr, "input", model_input(context, n));
    for (int n = 0; n < MODEL_OUTPUTS; ++n) describe(stderr, "output", model_output(context, n));
    model_destroy(context);
    return 2;
  }

  void *inputs[MODEL_INPUTS + 1], *outputs[MODEL_OUTPUTS + 1];
  int64_t* shapes[MODEL_INPUTS + 1];
  size_t bytes[MODEL_INPUTS + 1];
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    const model_tensor* tensor = model_input(context, n);
    shapes[n] = (int64_t*)grow(NULL, (size_t)tensor->rank * sizeof(int64_t));
    inputs[n] = read_input(paths[n], tensor, shapes[n], &bytes[n]);
  }
  check(model_resize(context, (const int64_t* const*)shapes));
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    if (bytes[n] != model_input(context, n)->bytes) describe(stderr, "input", model_input(context, n));
    require(bytes[n] == model_input(context, n)->bytes, paths[n], "its size is not that of the input");
  }
  for (int n = 0; n < MODEL_OUTPUTS; ++n) outputs[n] = grow(NULL, model_output(context, n)->bytes);

  check(model_run(context, (const void* const*)inputs, outputs));

  for (int n = 0; n < MODEL_OUTPUTS; ++n) {
    const model_tensor* tensor = model_output(context, n);
    const char* path = paths[MODEL_INPUTS + n];
    FILE* file = fopen(path, "wb");
    if (tensor->depends_on_data) outputs[n] = memcpy(grow(outputs[n], tensor->bytes), tensor->data, tensor->bytes);
    require(file && fwrite(outputs[n], 1, tensor->bytes, file) == tensor->bytes && !fclose(file), path, NULL);
    describe(stdout, "output", tensor);
    free(outputs[n]);
  }
  for (int n = 0; n < MODEL_INPUTS; ++n) free(inputs[n]), free(shapes[n]);
  model_destroy(context);
  return 0;
}
