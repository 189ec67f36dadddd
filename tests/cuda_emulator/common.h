// What kernels and the scheduler both know.

struct Index { unsigned x; };
enum Operand { OF_F16, OF_BF16, OF_TF32, OF_S8, OF_U8 };
// As in native.py.
enum Tally { TENSOR_OPERATIONS, SCALAR_OPERATIONS, BANK_CONFLICTS, BYTES_MOVED, TALLIES };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned long long tallies[TALLIES];
}
