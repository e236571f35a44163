// The arithmetic of 8-bit attention: INT8 queries and keys, E4M3 weights and values.
// Element i of an accumulator is in the thread's row i / 2 % 2.
//
// - Weights are scaled to each tile's own maximum, so a peak elsewhere in the row cannot flush a tile to zero.
// - An E4M3 code is close to linear in the logarithm of its value, so the code comes from the logit by one
//   multiply-add. An exponential per weight would take as long as both products together.
// - Keys are stored so that each lane of a quad gets 32 consecutive ones, which have a scale of their own.
// - Rows of ones below the values make the tensor cores sum the weights, exactly as they were rounded.
// - FP8 products accumulate with about 14 bits, so each tile's product is added to the output in fp32.
#pragma once

DEFINE_MMA(multiply_keys, "m64n128k32.s32.s8.s8", REGISTERS, int, "r", 64, "")
DEFINE_MMA(multiply_keys, "m64n128k32.s32.s8.s8", SHARED, int, "r", 64, "")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n136k32.f32.e4m3.e4m3", REGISTERS, float, "f", 68, ", 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n72k32.f32.e4m3.e4m3", REGISTERS, float, "f", 36, ", 1, 1")
#endif

using Logit = int;
constexpr bool VALUES_TRANSPOSED = true;
constexpr int SLOT_SUFFIX_BYTES = 8 * KEYS;

DEVICE void fill_slot_suffix(char* suffix) {
  if (threadIdx.x < SLOT_SUFFIX_BYTES / 4) ((u32*)suffix)[threadIdx.x] = 0x38383838;  // 1.0 in E4M3.
}

// Rounds x * 2^24 to a whole number of at least 0, for two values: these are the bits of a subnormal fp16.
DEVICE u32 to_codes(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

struct Softmax {
  static constexpr float HEADROOM = 32;
  // The largest finite code. Its value also lies as far above the logarithmic line as the average code's does.
  static constexpr float TOP_CODE = 126;

  float out[HEAD_DIM / 2] = {}, sum[2] = {}, reference[2] = {-3e38f, -3e38f}, query_scale[2];
  float key_scale, peak[2];                                             // Of the tile being weighed.
  float product[HEAD_DIM / 2 + 4] = {}, weight[2] = {}, value_scale = 0;  // Of the tile before, not yet collected.
  const float2* scales;
  u32 weights[KEYS / 8];

  DEVICE Softmax(float logit_scale, const float* query_scales, const float2* tile_scales, int head, int query, int queries, int tiles)
      : scales(tile_scales + ((i64)head * (tiles + 1) + tiles) * 4 + threadIdx.x % 4) {
    UNROLL for (int r = 0; r < 2; r++)
      query_scale[r] = logit_scale * __ldg(query_scales + (i64)head * queries + min(query + 8 * r, queries - 1));
    key_scale = __ldg(&scales->x);
  }

  // Turns logits into codes times 2^-24, in place. Of the FIRST tile, only `present` keys exist.
  template <bool FIRST>
  DEVICE void weigh(int (&x)[KEYS / 2], int present) {
    auto absent = [&](int i) { return FIRST && i / 4 * 2 + i % 2 >= present - (int)threadIdx.x % 4 * 32; };
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (absent(i)) x[i] = x[i & 2];
    int top[2] = {max(x[0], x[1]), max(x[2], x[3])};
    UNROLL for (int i = 4; i < KEYS / 2; i += 2) top[i / 2 % 2] = max(top[i / 2 % 2], max(x[i], x[i + 1]));
    float slope[2], offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float scale = query_scale[r] * key_scale;
      peak[r] = quad_max(absent(0) ? MINUS_INFINITY : top[r] * scale);
      slope[r] = scale * (8 * 0x1p-24f);
      offset[r] = fmaf(peak[r], -8 * 0x1p-24f, TOP_CODE * 0x1p-24f);
    }
    key_scale = __ldg(&scales[-4].x);  // Each head's scales start with a spare tile.
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      x[i] = absent(i) ? 0 : __float_as_int(fmaf(x[i], slope[i / 2 % 2], offset[i / 2 % 2]));
      pin(x[i]);  // Keeps this ahead of the wait for the values.
    }
  }

  // The values are stored in the order in which this packs the keys.
  DEVICE void pack(const int (&x)[KEYS / 2]) {
    auto codes = [&](int i) { return to_codes(__int_as_float(x[i]), __int_as_float(x[i + 1])); };
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      const int first = i / 2 * 8 + i % 2 * 2;
      weights[i] = __byte_perm(codes(first), codes(first + 4), 0x6420);
      pin(weights[i]);
    }
  }

  DEVICE void start_values(u32 address) {
    mma_begin();
    const u64 tile = matrix_descriptor<128>(address);
    UNROLL for (int step = 0; step < KEYS / 32; step++)
      multiply_values(product, weights + 4 * step, advanced(tile, 32 * step), step > 0);
    mma_commit();

    value_scale = __ldg(&scales->y);
    scales -= 4;
    if (__any_sync(~0u, max(peak[0] - reference[0], peak[1] - reference[1]) > HEADROOM)) move_reference();
    UNROLL for (int r = 0; r < 2; r++) weight[r] = exp2_fast(peak[r] - reference[r]);
  }

  DEVICE void move_reference() {
    UNROLL for (int r = 0; r < 2; r++) {
      const float fade = exp2_fast(min(reference[r] - peak[r], 0.0f));
      reference[r] = max(reference[r], peak[r]);
      sum[r] *= fade;
      UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) out[i / 2 * 4 + 2 * r + i % 2] *= fade;
    }
  }

  DEVICE void wait_values() { mma_wait<0>(product); }

  DEVICE void collect() {
    if (COLLECT == 1) value_scale = __shfl_sync(~0u, value_scale, 0);
    const float factor[2] = {weight[0] * value_scale, weight[1] * value_scale};
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) {
      out[i] = fmaf(product[i], factor[i / 2 % 2], out[i]);
      pin(out[i]);
    }
    UNROLL for (int r = 0; r < 2; r++) {
      sum[r] = fmaf(product[HEAD_DIM / 2 + 2 * r], weight[r], sum[r]);
      pin(sum[r]);
    }
  }

  DEVICE float total(int r) const { return sum[r]; }
};
