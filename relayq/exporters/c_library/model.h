// A model compiled by relayq. Link with -lmodel.
//
// TENSORS
#ifndef MODEL_INCLUDED
#define MODEL_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MODEL_INPUTS = INPUT_COUNT, MODEL_OUTPUTS = OUTPUT_COUNT };

typedef enum {
  MODEL_OK = 0,
  MODEL_BAD_ARGUMENT = 1,
  MODEL_BAD_SHAPE = 2,
  MODEL_BAD_INDEX = 3,  // such as a token id beyond the vocabulary
  MODEL_NO_MEMORY = 4,
  MODEL_WRONG_CPU = 5,
  MODEL_FAILED = 6,
  MODEL_BAD_VALUE = 7  // an input has NaN, or is far beyond the range that the model was calibrated on
} model_status;

// Elements lie in row-major order, with no gaps, at any address. A bool is a byte of 0 or 1.
typedef struct {
  const char* name;   // in UTF-8
  const char* dtype;  // as NumPy spells it, such as "float32"
  size_t element_bytes;
  int rank;
  const int64_t* shape;  // -1 for an open dimension, until model_resize
  size_t bytes;          // 0 while a dimension is open
  // Such an output's dimensions stay open until a run. The context then holds it at `data`, until it runs or is resized.
  int depends_on_data;
  const void* data;
} model_tensor;

// Its own threads and working memory. Contexts share only the weights. Each serves one caller at a time.
typedef struct model_context model_context;

// `threads` counts the caller's. 0 means one for each CPU that the caller may use, which is also the most.
model_status model_create(model_context** context, int threads);
void model_destroy(model_context* context);

// Null if there is no such tensor. The context owns the result, and model_resize updates it.
const model_tensor* model_input(const model_context* context, int number);
const model_tensor* model_output(const model_context* context, int number);

// Sets the open dimensions for the runs that follow. `shapes` has each input's whole shape, or null for a fixed one.
// After a failure they are open again.
model_status model_resize(model_context* context, const int64_t* const* shapes);

// Each array has a pointer to the `bytes` of each tensor. After a failure the outputs are unchanged.
// The pointer for an output that `depends_on_data` is ignored: model_output gives its shape and its `data`.
model_status model_run(model_context* context, const void* const* inputs, void* const* outputs);

// A session. From now on the context keeps this output, as this input of its next run: a KV cache, or a state.
// Runs write nothing to the output's pointer. They read the input's only the first time, and after model_resize is
// given a shape for that input, which starts a new sequence. With null for its shape, model_resize uses the one kept.
model_status model_keep(model_context* context, int output, int input);
// Makes the first output of a decoder hold its last token alone, or all tokens again. Call model_resize after it.
model_status model_last_token(model_context* context, int is_on);
// Keeps only the first `length` positions of the KV cache.
model_status model_trim(model_context* context, int64_t length);
// Keeps these `count` rows of the batch, in this order. One may be repeated. Call model_resize after it.
model_status model_select(model_context* context, const int64_t* rows, int64_t count);
// Makes a context that goes on from the same cache, in memory of its own.
model_status model_copy(const model_context* context, model_context** copy);

// The cause of the calling thread's latest failure.
const char* model_error(void);

#ifdef __cplusplus
}
#endif
#endif
