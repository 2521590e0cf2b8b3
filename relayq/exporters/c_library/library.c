// The functions of the header. What differs from one model to the next is in tables.h.
#define _GNU_SOURCE
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "api.h"
#include "pool.h"

enum Op { NUMBER, DIMENSION, VARIABLE, ADD, SUBTRACT, MULTIPLY, QUOTIENT, REMAINDER, LARGER, SMALLER };

// A number, axis `right` of input `left`, variable `left`, or an op on two earlier formulas.
// The other tables name formulas by number.
typedef struct {
  enum Op op;
  int64_t left, right;
} Formula;

typedef struct {
  const char *name, *dtype;
  int element_bytes, kind, bits, rank, shape[MAX_AXES];
  bool depends_on_data;
} Declared;

typedef struct {
  const char* node;
  int left, right;
  enum { EQUAL, AT_MOST, BROADCASTS } relation;
} Requirement;

// Unless `after_index` is empty, the message goes on with the index and then with that.
typedef struct {
  const char *message, *after_index;
  bool is_of_index;
} Check;

// An output that is an input with more appended along `axis`.
typedef struct {
  int output, input, axis;
} Cache;

#include "tables.h"

// The entry function takes any status, the constants and the arena after the inputs and outputs.
enum { PORTS = MODEL_INPUTS + MODEL_OUTPUTS, STATUS = PORTS, CONSTANTS = PORTS + HAS_STATUS, ARENA, TENSORS, CPU = 1 };
enum { FORMULAS = sizeof formulas / sizeof *formulas };

void ENTRY(void);
extern const char relayq_constants[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n.balign 64\nrelayq_constants:\n.incbin \"constants.bin\"\n.popsection");

// What a session keeps for one input. A KV cache has room for `capacity` positions along its axis.
typedef struct {
  bool is_kept, is_held;
  int output;
  const Cache* cache;
  char* data;
  int64_t shape[MAX_AXES], capacity;
} Kept;

struct model_context {
  RelayqPool* pool;
  int threads;
  bool has_sizes;
  int64_t runs, settings[VARIABLES + LAST_ONLY + 1];
  Kept kept[MODEL_INPUTS + 1];
  model_tensor described[TENSORS];
  RelayqTensor tensors[TENSORS];
  size_t capacity[TENSORS];
  int64_t shapes[TENSORS][MAX_AXES], values[FORMULAS];
};

static _Thread_local char message[1024];

__attribute__((format(printf, 2, 3))) static model_status fail(model_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char* model_error(void) { return message; }

// As in Python, and a divisor of 0 counts as 1. False on overflow.
static bool apply(enum Op op, int64_t a, int64_t b, int64_t* result) {
  if (op == ADD) return !__builtin_add_overflow(a, b, result);
  if (op == SUBTRACT) return !__builtin_sub_overflow(a, b, result);
  if (op == MULTIPLY) return !__builtin_mul_overflow(a, b, result);
  if (op == LARGER || op == SMALLER) return *result = (a > b) == (op == LARGER) ? a : b, true;
  if (a == INT64_MIN) return false;
  b += !b;
  bool rounds_up = a % b && (a < 0) != (b < 0);
  return *result = op == QUOTIENT ? a / b - rounds_up : a % b + rounds_up * b, true;
}

static bool is_static(int tensor, int axis) { return formulas[declared[tensor].shape[axis]].op == NUMBER; }

static bool is_dynamic(int tensor) {
  for (int axis = 0; axis < declared[tensor].rank; ++axis)
    if (!is_static(tensor, axis)) return true;
  return false;
}

static void forget_size(model_context* context, int n) {
  size_t bytes = is_dynamic(n) ? 0 : declared[n].element_bytes;
  for (int axis = 0; axis < declared[n].rank; ++axis)
    bytes *= context->shapes[n][axis] = is_static(n, axis) ? formulas[declared[n].shape[axis]].left : -1;
  context->described[n].bytes = bytes;
  context->described[n].data = NULL;
}

static void forget_sizes(model_context* context) {
  context->has_sizes = false;
  for (int n = 0; n < TENSORS; ++n) forget_size(context, n);
}

static void forget_results(model_context* context) {
  for (int n = MODEL_INPUTS; n < PORTS; ++n)
    if (declared[n].depends_on_data) forget_size(context, n);
}

static model_status too_large(void) { return fail(MODEL_BAD_SHAPE, "The shapes are too large."); }

static model_status evaluate(int64_t* values, int64_t shapes[][MAX_AXES], const int64_t* variables) {
  for (int n = 0; n < FORMULAS; ++n) {
    Formula x = formulas[n];
    if (x.op == NUMBER || x.op == DIMENSION) values[n] = x.op == NUMBER ? x.left : shapes[x.left][x.right];
    else if (x.op == VARIABLE) values[n] = variables[x.left];
    else if (!apply(x.op, values[x.left], values[x.right], &values[n])) return too_large();
  }
  return MODEL_OK;
}

static model_status unmet(const Requirement* x, const char* what, int64_t left, int64_t right, const char* fix) {
  return fail(MODEL_BAD_SHAPE, "The model can't take %s: at '%s' it needs %" PRId64 " to be %s %" PRId64 ". %s", what,
              x->node, left, x->relation == AT_MOST ? "at most" : "equal to", right, fix);
}

static model_status check_shapes(const int64_t* values, int64_t shapes[][MAX_AXES]) {
  for (int n = 0; n < MODEL_INPUTS; ++n)
    for (int axis = 0; axis < declared[n].rank; ++axis)
      if (shapes[n][axis] != values[declared[n].shape[axis]])
        return fail(MODEL_BAD_SHAPE, "Dimension %d of input '%s' is %" PRId64 ", but must be %" PRId64 ".", axis,
                    declared[n].name, shapes[n][axis], values[declared[n].shape[axis]]);
  for (const Requirement* x = requirements; x->node; ++x) {
    const int64_t left = values[x->left], right = values[x->right];
    if (!(left == right || (x->relation == AT_MOST && left < right) || (x->relation == BROADCASTS && left == 1)))
      return unmet(x, "these shapes", left, right, "Resize or pad the input.");
  }
  return MODEL_OK;
}

// Each block grows to the largest request, and no further.
static model_status reserve(model_context* context, int n, size_t bytes) {
  RelayqTensor* tensor = &context->tensors[n];
  if (n == CONSTANTS || (tensor->data && bytes <= context->capacity[n])) return MODEL_OK;
  free(tensor->data);
  if (!(tensor->data = relayq_allocate(context->capacity[n] = bytes)))
    return context->has_sizes = false, fail(MODEL_NO_MEMORY, "There is no memory for %zu bytes.", bytes);
  memset(tensor->data, 0, bytes);
  return MODEL_OK;
}

static model_status fit(model_context* context, int n) {
  size_t bytes = declared[n].element_bytes;
  for (int axis = 0; axis < declared[n].rank; ++axis) {
    const int64_t length = context->values[declared[n].shape[axis]];
    if (__builtin_mul_overflow(bytes, context->shapes[n][axis] = length < 0 ? 0 : length, &bytes)) return too_large();
  }
  context->described[n].bytes = bytes;
  // A KV cache lies where the session keeps it.
  for (const Kept* x = context->kept; x < context->kept + MODEL_INPUTS; ++x)
    if (x->cache && (n == x->cache->input || n == MODEL_INPUTS + x->output)) return MODEL_OK;
  return reserve(context, n, bytes);
}

#include "session.h"

static model_status set_sizes(model_context* context, const int64_t* const* given) {
  int64_t shapes[TENSORS][MAX_AXES];
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    const int64_t* shape = given ? given[n] : NULL;
    if (!shape && context->kept[n].is_held) shape = context->kept[n].shape;
    if (!shape && is_dynamic(n)) return fail(MODEL_BAD_ARGUMENT, "Input '%s' is dynamic, and needs a shape.", declared[n].name);
    for (int axis = 0; axis < declared[n].rank; ++axis)
      if ((shapes[n][axis] = (shape ? shape : context->shapes[n])[axis]) < 0)
        return fail(MODEL_BAD_SHAPE, "Dimension %d of input '%s' is negative.", axis, declared[n].name);
  }
  model_status status = evaluate(context->values, shapes, context->settings);
  if (!status) status = check_shapes(context->values, shapes);
  for (int n = 0; n < TENSORS && !status; ++n) status = fit(context, n);
  forget_results(context);
  context->has_sizes = !status;
  return status;
}

model_status model_resize(model_context* context, const int64_t* const* shapes) {
  if (!context) return fail(MODEL_BAD_ARGUMENT, "The context is null.");
  model_status status = set_sizes(context, shapes);
  if (status) forget_sizes(context);
  for (int n = 0; n < MODEL_INPUTS && shapes && !status; ++n)
    if (shapes[n]) context->kept[n].is_held = false;
  return status;
}

// What a session holds has grown since its shapes were set. The other inputs keep theirs.
static model_status follow_what_is_held(model_context* context) {
  const int64_t* shapes[MODEL_INPUTS + 1];
  bool holds_any = false;
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    shapes[n] = context->kept[n].is_held ? NULL : context->shapes[n];
    holds_any |= context->kept[n].is_held;
  }
  model_status status = holds_any ? set_sizes(context, shapes) : MODEL_OK;
  if (status) forget_sizes(context);
  return status;
}

model_status model_create(model_context** result, int threads) {
  if (result) *result = NULL;
  if (!result || threads < 0) return fail(MODEL_BAD_ARGUMENT, "model_create needs a place for the context, and 0 or more threads.");
  const char* feature = missing_feature();
  if (feature) return fail(MODEL_WRONG_CPU, "This CPU lacks %s. Export the model again, with --target for it.", feature);
  model_context* context = calloc(1, sizeof *context);
  if (!context || !(context->pool = relayq_pool_create(RELAYQ_SPINS)))
    return free(context), fail(MODEL_NO_MEMORY, "There is no memory for a context.");
  cpu_set_t usable;
  int most = sched_getaffinity(0, sizeof usable, &usable) ? CPU_SETSIZE : CPU_COUNT(&usable);
  context->threads = threads && threads < most ? threads : most;
  for (int n = 0; n < TENSORS; ++n) {
    const Declared* x = &declared[n];
    context->described[n] = (model_tensor){x->name, x->dtype, x->element_bytes, x->rank, context->shapes[n], 0,
                                           x->depends_on_data, NULL};
    context->tensors[n] = (RelayqTensor){NULL, CPU, 0, x->rank, x->kind, x->bits, 1, context->shapes[n], NULL, 0};
  }
  context->tensors[CONSTANTS].data = (void*)relayq_constants;
  forget_sizes(context);
  *result = context;
  return MODEL_OK;
}

void model_destroy(model_context* context) {
  if (!context) return;
  relayq_pool_destroy(context->pool);
  for (int n = 0; n < TENSORS; ++n)
    if (n != CONSTANTS) free(context->tensors[n].data);
  for (int n = 0; n < MODEL_INPUTS; ++n) free(context->kept[n].data);
  free(context);
}

const model_tensor* model_input(const model_context* context, int number) {
  return context && number >= 0 && number < MODEL_INPUTS ? &context->described[number] : NULL;
}

const model_tensor* model_output(const model_context* context, int number) {
  return context && number >= 0 && number < MODEL_OUTPUTS ? &context->described[MODEL_INPUTS + number] : NULL;
}

// A model that takes its samples apart has a status for each. The largest is that of the first check to fail.
static model_status outcome_of_checks(const model_context* context) {
  const int64_t *statuses = context->tensors[STATUS].data, unit = (int64_t)1 << INDEX_BITS;
  int64_t worst = 0;
  for (size_t n = 0; HAS_STATUS && n < context->described[STATUS].bytes / sizeof worst; ++n)
    if (statuses[n] > worst) worst = statuses[n];
  if (!worst) return MODEL_OK;
  const Check* check = &checks[MAX_CHECKS - worst / unit];
  const model_status status = check->is_of_index ? MODEL_BAD_INDEX : MODEL_BAD_VALUE;
  if (!*check->after_index) return fail(status, "%s", check->message);
  return fail(status, "%s%" PRId64 "%s", check->message, worst % unit - (unit / 2 - 1), check->after_index);
}

static model_status make_steps(model_context* context, int first, int last) {
  RelayqTensor tensors[TENSORS];
  memcpy(tensors, context->tensors, sizeof tensors);
  for (const Kept* x = context->kept; x < context->kept + MODEL_INPUTS; ++x)
    if (x->cache) tensors[x - context->kept].data = tensors[MODEL_INPUTS + x->output].data = x->data;
  int outcome = relayq_pool_run(context->pool, context->threads, ENTRY, tensors, TENSORS, first, last);
  if (outcome == RELAYQ_NO_MEMORY) return fail(MODEL_NO_MEMORY, "There is no memory for a kernel's scratch.");
  return outcome ? fail(MODEL_FAILED, "A kernel refused its operands.") : MODEL_OK;
}

// Code whose shapes depend on data stops if the arena is too small, and then starts again in a larger one.
static model_status make_steps_until_they_fit(model_context* context) {
  for (const int64_t run = context->runs++;;) {
    int64_t* variables = context->tensors[ARENA].data;
    memcpy(variables, context->settings, VARIABLES * sizeof *variables);
    variables[CAPACITY] = context->capacity[ARENA];
    variables[RUN_NUMBER] = run;
    model_status status = make_steps(context, 0, STEPS - DELIVERS);
    if (status || !variables[OUTCOME]) return status;
    if (variables[OUTCOME] > 0)
      return unmet(&later_requirements[variables[OUTCOME] - 1], "this data", variables[LEFT], variables[RIGHT], "Check the input.");
    if (variables[OUTCOME] == TOO_LARGE || (uint64_t)variables[USED] > SIZE_MAX / 2) return too_large();
    if ((status = reserve(context, ARENA, variables[USED] + variables[USED] / 2))) return status;
  }
}

// The last step copies the outputs whose shapes depend on data, now that those are known.
static model_status deliver(model_context* context) {
  model_status status = evaluate(context->values, context->shapes, context->tensors[ARENA].data);
  for (int n = MODEL_INPUTS; n < PORTS && !status; ++n)
    if (declared[n].depends_on_data && !(status = fit(context, n))) context->described[n].data = context->tensors[n].data;
  return status ? status : make_steps(context, STEPS - 1, STEPS);
}

model_status model_run(model_context* context, const void* const* inputs, void* const* outputs) {
  if (!context || (MODEL_INPUTS > 0 && !inputs) || !outputs) return fail(MODEL_BAD_ARGUMENT, "An argument of model_run is null.");
  for (int n = 0; n < MODEL_INPUTS && !context->has_sizes; ++n)
    if (is_dynamic(n)) return fail(MODEL_BAD_SHAPE, "Input '%s' has dynamic dimensions. Call model_resize first.", declared[n].name);
  model_status status = context->has_sizes ? follow_what_is_held(context) : model_resize(context, NULL);
  forget_results(context);
  for (int n = 0; n < PORTS && !status; ++n)
    if (context->described[n].bytes && is_the_callers(context, n) && !(n < MODEL_INPUTS ? inputs[n] : outputs[n - MODEL_INPUTS]))
      status = fail(MODEL_BAD_ARGUMENT, "The pointer for '%s' is null.", declared[n].name);
  if (status) return status;
  for (int n = 0; n < MODEL_INPUTS && !status; ++n)
    if (context->kept[n].is_kept) status = before_a_run(context, n, inputs[n]);
    else if (context->described[n].bytes) memcpy(context->tensors[n].data, inputs[n], context->described[n].bytes);
  // The code checks the dimensions that these share with the inputs, even before it fills them.
  for (int n = MODEL_INPUTS; n < PORTS && !status; ++n)
    if (declared[n].depends_on_data) status = fit(context, n);
  if (!status) status = VARIABLES > 0 ? make_steps_until_they_fit(context) : make_steps(context, 0, STEPS);
  if (!status) status = outcome_of_checks(context);
  if (!status && DELIVERS) status = deliver(context);
  for (int n = 0; n < MODEL_INPUTS && !status; ++n)
    if (context->kept[n].is_kept) status = after_a_run(context, n);
  if (status) return forget_results(context), status;
  for (int n = MODEL_INPUTS; n < PORTS; ++n)
    if (context->described[n].bytes && !declared[n].depends_on_data && is_the_callers(context, n))
      memcpy(outputs[n - MODEL_INPUTS], context->tensors[n].data, context->described[n].bytes);
  return MODEL_OK;
}
