// LayerNorm, modulation and quantisation to FP8. A warp takes one whole token, so it needs no barrier.
//
// A lane has 4 of every 128 channels, at which each load of the fp32 scales and shifts takes whole cache lines.
//
// Set by the loader: FP16, WIDTH (a multiple of 128), WARPS, RESIDENT (blocks per multiprocessor).
#include "hopper.cuh"

constexpr int PIECES = WIDTH / 128;

struct Problem {
  const uint2* x;      // [rows, tokens, WIDTH]
  const float* scale;  // [rows, WIDTH], as the next.
  const float* shift;
  u32* out;
  float* token_sizes;  // Every token's scale, then every token's length.
  i64 scale_stride, shift_stride;
  int tokens;
  float eps;
};

DEVICE float warp_sum(float x) {
  UNROLL for (int step = 1; step < 32; step *= 2)
    x += __shfl_xor_sync(~0u, x, step);
  return x;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) norm_fp8(const __grid_constant__ Problem p) {
  // From last to first. The layer before wrote the last tokens last, so they are still in the L2 cache.
  const int row = gridDim.y - 1 - blockIdx.y, in_row = (gridDim.x - 1 - blockIdx.x) * WARPS + threadIdx.x / 32;
  if (in_row >= p.tokens) return;
  const i64 token = (i64)row * p.tokens + in_row;
  const int lane = threadIdx.x % 32;

  float x[4 * PIECES];
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    const uint2 four = __ldcg(p.x + (token * PIECES + piece) * 32 + lane);
    UNROLL for (int i = 0; i < 4; i++)
      x[4 * piece + i] = unpack_16_bit<FP16>(i < 2 ? four.x : four.y, i % 2);
  }

  float sum[2] = {}, spread[2] = {};  // Two of each, so that the additions overlap.
  UNROLL for (int i = 0; i < 4 * PIECES; i++)
    sum[i % 2] += x[i];
  const float mean = warp_sum(sum[0] + sum[1]) * (1.0f / WIDTH);
  UNROLL for (int i = 0; i < 4 * PIECES; i++) {
    x[i] -= mean;
    spread[i % 2] = fmaf(x[i], x[i], spread[i % 2]);
  }
  const float gain = rsqrtf(warp_sum(spread[0] + spread[1]) * (1.0f / WIDTH) + p.eps);

  float peak = 0, squares = 0;
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    float scale[4], shift[4];
    load_4(scale, p.scale + row * p.scale_stride + 128 * piece + 4 * lane);
    load_4(shift, p.shift + row * p.shift_stride + 128 * piece + 4 * lane);
    UNROLL for (int i = 0; i < 4; i++) {
      float& y = x[4 * piece + i];
      y = fmaf(y * gain, scale[i], shift[i]);
      peak = max(peak, fabsf(y)), squares = fmaf(y, y, squares);
    }
  }

  // Floats that are not negative are ordered as their bits are.
  peak = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(peak)));
  const float token_scale = max(peak, 1e-12f) * (1.0f / 448), factor = inverse_fast(token_scale);
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    const float* y = x + 4 * piece;
    p.out[(token * PIECES + piece) * 32 + lane] = pack_e4m3(y[0] * factor, y[1] * factor, y[2] * factor, y[3] * factor);
  }
  const float length = sqrtf(warp_sum(squares));
  if (lane == 0) p.token_sizes[token] = token_scale, p.token_sizes[(i64)gridDim.y * p.tokens + token] = length;
}
