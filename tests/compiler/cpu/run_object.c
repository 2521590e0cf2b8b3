// Calls a compiled model's `run` with no TVM runtime, for qemu-user. Standard input has each tensor; all are written back.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

static int64_t next(void) {
  int64_t number;
  if (fread(&number, 8, 1, stdin) != 1) exit(2);
  return number;
}

int run(int64_t* values, int* codes, int count, void* result, int* result_code, void* resource);
int __tvm_ffi_run(void* self, int64_t* arguments, int count, void* result);

int main(void) {
  enum { TENSOR = 7, MOST = 32 };
  int64_t first = next(), last = next(), count = next(), values[MOST], sizes[MOST], tagged[2 * MOST], result[2] = {0};
  int codes[MOST];
  Tensor tensors[MOST];
  for (int i = 0; i < count; ++i) {
    Tensor* tensor = &tensors[i];
    *tensor = (Tensor){.device_type = 1, .lanes = 1, .shape = malloc(64)};
    tensor->code = next(), tensor->bits = next(), tensor->ndim = next(), sizes[i] = tensor->bits / 8;
    for (int axis = 0; axis < tensor->ndim; ++axis) sizes[i] *= tensor->shape[axis] = next();
    tensor->data = aligned_alloc(64, (sizes[i] + 127) / 64 * 64);
    if (fread(tensor->data, 1, sizes[i], stdin) != sizes[i]) return 2;
    values[i] = (uintptr_t)tensor;
  }
  values[count] = first, values[count + 1] = last;
  for (int i = 0; i < count + 2; ++i) {
    codes[i] = i < count ? TENSOR : 0;
    tagged[2 * i] = i < count ? TENSOR : 1, tagged[2 * i + 1] = values[i];
  }
  int failed = RELAY ? run(values, codes, count + 2, result, codes + MOST - 1, 0) : __tvm_ffi_run(0, tagged, count + 2, result);
  for (int i = 0; i < count; ++i) fwrite(tensors[i].data, 1, sizes[i], stdout);
  return failed;
}
