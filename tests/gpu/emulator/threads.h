// What the kernels, the scheduler of their threads and the driver share.
enum State { AT_MMA, AT_FLOAT16_MMA, AT_LDMATRIX, AT_SHUFFLE, AT_BARRIER, DONE };
struct Fragments { int a[4], b[2], c[4]; bool a_is_unsigned; };
struct Float16Fragments { int a[4], b[2]; float c[4]; };
struct Matrices { const int* row; bool transposes; int words[4]; };
struct Shuffle { uint64_t bits; int source; };
struct Kernel { void (*thread)(uint64_t* arguments); const int* sizes; int float_flags; char* dynamic_shared; int allowed_shared; };
constexpr int MOST_SHARED = 99 << 10;  // for a block, on the smallest GPUs from sm_80
struct Index { unsigned x; };

extern "C" {
extern Index threadIdx, blockIdx;
// Returns once the warp or the block has done `state` on each thread's `operands`.
void emulated_pause(State state, void* operands);
void emulated_copy(void* to, const void* from, int size);
void emulated_commit();
void emulated_wait(int pending);
void emulated_launch(const Kernel* kernel, uint64_t* arguments, unsigned blocks, unsigned size, unsigned shared);
void emulated_require(bool condition, const char* fault);
}
