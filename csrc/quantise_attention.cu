// Norms, rotates and quantises queries and keys for 8-bit attention. See attention_8bit.py for the arithmetic.
//
// A block takes a RUN of tokens through some heads, for which their rotations are loaded once. A thread has 32
// channels of one token, in four pieces of 8, and mixes them with a Hadamard transform. It writes them side by side:
// the order of the channels does not matter, since queries and keys share it.
//
// Set by the loader: FP16, HEAD_DIM, RUN, LONGEST (vector, in steps of INT8).
#include "hopper.cuh"

constexpr int LANES = HEAD_DIM / 32, WARPS = RUN * LANES / 32;

struct Problem {
  const uint4* qkv;      // [rows, tokens, 3, heads, HEAD_DIM]
  const float* squares;  // [rows, tokens, 3], over all heads. Null, as the next two, for no norm and no rotation.
  const float* weight;   // [2, heads, HEAD_DIM]
  const float* rope;     // [tokens, HEAD_DIM]
  const float* means;    // [rows, heads, HEAD_DIM]
  uint4* out;            // [2, rows, heads, padded tokens, HEAD_DIM]
  float* query_scales;
  float2* tile_scales;
  int tokens, heads, block_heads;
  float eps;
};

DEVICE void load_vector(float (&to)[32], const float* from) {
  UNROLL for (int piece = 0; piece < 4; piece++)
    load_8(to + 8 * piece, from + 8 * (piece * LANES + threadIdx.x % LANES));
}

extern "C" __global__ void __launch_bounds__(RUN* LANES, 128 / RUN)
    quantise_attention(const __grid_constant__ Problem p) {
  __shared__ float peaks[2][WARPS];
  // From last to first. The projection wrote the last tokens last, so they are still in the L2 cache.
  const int runs = gridDim.y, run = runs - 1 - blockIdx.y, row = gridDim.z - 1 - blockIdx.z;
  const int is_key = blockIdx.x % 2, first_head = blockIdx.x / 2 * p.block_heads;
  const int end_head = min(first_head + p.block_heads, p.heads);
  const int lane = threadIdx.x % LANES, within = threadIdx.x / LANES;
  const int token = min(run * RUN + within, p.tokens - 1);
  // A run's keys go to the columns of the logits that one lane of a quad holds.
  const int place = is_key ? run / 4 * (4 * RUN) + within / 2 * 8 + run % 4 * 2 + within % 2 : run * RUN + within;
  const i64 part = ((i64)row * p.tokens + token) * 3 + is_key;
  const uint4* from = p.qkv + part * p.heads * (HEAD_DIM / 8) + lane;

  uint4 coming[4];
  auto fetch = [&](int head) {
    UNROLL for (int piece = 0; piece < 4; piece++)
      coming[piece] = __ldcs(from + head * (HEAD_DIM / 8) + piece * LANES);
  };
  fetch(first_head);
  float turn[32];
  if (p.rope) {
    load_vector(turn, p.rope + (i64)token * HEAD_DIM);
    const float inverse_rms = rsqrtf(p.squares[part] / (p.heads * HEAD_DIM) + p.eps);
    UNROLL for (int i = 0; i < 32; i++)
      turn[i] *= inverse_rms;
  }

  for (int head = first_head; head < end_head; head++) {
    float x[32], other[32];
    UNROLL for (int i = 0; i < 32; i++)
      x[i] = unpack_16_bit<FP16>(((const u32*)coming)[i / 2], i % 2);
    if (head + 1 < end_head) fetch(head + 1);
    const i64 row_and_head = (i64)row * p.heads + head;
    if (p.rope) {
      load_vector(other, p.weight + (is_key * p.heads + head) * HEAD_DIM);
      UNROLL for (int i = 0; i < 32; i += 2) {
        const float even = x[i] * other[i], odd = x[i + 1] * other[i + 1];
        x[i] = even * turn[i] - odd * turn[i + 1], x[i + 1] = even * turn[i + 1] + odd * turn[i];
      }
    }
    if (is_key) {
      load_vector(other, p.means + row_and_head * HEAD_DIM);
      UNROLL for (int i = 0; i < 32; i++)
        x[i] -= other[i];
    }
    UNROLL for (int stage = 0; stage < 5; stage++) {
      UNROLL for (int i = 0; i < 32; i++) {
        if (i >> stage & 1) continue;
        const float first = x[i], second = x[i + (1 << stage)];
        x[i] = first + second, x[i + (1 << stage)] = first - second;
      }
    }

    float peak = 1e-12f, square = 0;
    UNROLL for (int i = 0; i < 32; i++)
      peak = max(peak, fabsf(x[i])), square = fmaf(x[i], x[i], square);
    UNROLL for (int step = 1; step < LANES; step *= 2)
      square += __shfl_xor_sync(~0u, square, step);
    peak = max(peak, square * rsqrtf(square + 1e-30f) * (127.0f / LONGEST));
    if (is_key) {
      peak = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(peak)));
      if (threadIdx.x % 32 == 0) peaks[head % 2][threadIdx.x / 32] = peak;
      __syncthreads();
      UNROLL for (int warp = 0; warp < WARPS; warp++)
        peak = max(peak, peaks[head % 2][warp]);
      if (threadIdx.x == 0) p.tile_scales[row_and_head * (runs + 4) + 4 + run].x = peak * (1.0f / 127);
    } else {
      UNROLL for (int step = 1; step < LANES; step *= 2)
        peak = max(peak, __shfl_xor_sync(~0u, peak, step));
      // The transform made queries and keys each sqrt(32) times longer.
      if (lane == 0 && place < p.tokens) p.query_scales[row_and_head * p.tokens + place] = peak * (1.0f / (127 * 32));
    }

    // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
    const float factor = __fdividef(127, peak);
    auto whole = [&](int i) { return __float_as_uint(fmaf(x[i], factor, 12582912.0f)); };
    auto four = [&](int i) {
      return __byte_perm(__byte_perm(whole(i), whole(i + 1), 0x40), __byte_perm(whole(i + 2), whole(i + 3), 0x40),
                         0x5410);
    };
    const i64 vector = (is_key * (i64)gridDim.z * p.heads + row_and_head) * (runs * RUN) + place;
    UNROLL for (int half = 0; half < 2; half++)
      p.out[(vector * 2 + half) * LANES + lane] = {four(16 * half), four(16 * half + 4), four(16 * half + 8),
                                                   four(16 * half + 12)};
  }
}
