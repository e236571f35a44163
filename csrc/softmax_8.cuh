// The arithmetic of 8-bit attention: INT8 queries and keys, E4M3 weights and values.
// Element i of an accumulator is in the thread's row i / 2 % 2.
//
// - Weights are scaled to each tile's own maximum, so a peak elsewhere in the row cannot flush a tile to zero.
// - An E4M3 code is close to linear in the logarithm of its value, so the code comes from the logit by one
//   multiply-add. An exponential per weight would take as long as both products together.
// - Rows of ones below the values make the tensor cores sum the weights, exactly as they were rounded.
// - FP8 products accumulate with about 14 bits, so each tile's product is added to the output in fp32.
#pragma once

DEFINE_MMA(multiply_keys, "m64n128k32.s32.s8.s8", int, "r", 64, "")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n136k32.f32.e4m3.e4m3", float, "f", 68, ", 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n72k32.f32.e4m3.e4m3", float, "f", 36, ", 1, 1")
#endif

using Logit = int;
constexpr int ABSENT = -(1 << 30);
constexpr bool VALUES_TRANSPOSED = true;
// At head size 128 the registers do not hold both products' operands and results at once.
constexpr bool ONE_PRODUCT_AT_A_TIME = HEAD_DIM == 128 || CONSUMERS == 3;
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

  float out[HEAD_DIM / 2] = {}, reference[2], sum[2] = {}, query_scale[2], tile_weight[2], value_scale;
  float product[HEAD_DIM / 2 + 4];
  float2 scales;  // Of the coming tile's keys and values.
  const float2* tile_scales;
  u32 weights[KEYS / 8];

  DEVICE Softmax(float logit_scale, const float* query_scales, const float2* all_tile_scales, int head, int query, int queries, int tiles)
      : tile_scales(all_tile_scales + (i64)head * (tiles + 1)) {
    UNROLL for (int r = 0; r < 2; r++) {
      query_scale[r] = logit_scale * __ldg(query_scales + (i64)head * queries + min(query + 8 * r, queries - 1));
      reference[r] = -3e38f;
    }
    scales = __ldg(tile_scales);
  }

  DEVICE void weigh(const int (&x)[KEYS / 2], int tile) {
    int top[4] = {max(x[0], x[1]), max(x[2], x[3]), max(x[4], x[5]), max(x[6], x[7])};
    UNROLL for (int i = 8; i < KEYS / 2; i += 2) top[i / 2 % 4] = max(top[i / 2 % 4], max(x[i], x[i + 1]));
    float peak[2], slope[2], offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float best = quad_max(max(top[r], top[r + 2])), scale = query_scale[r] * scales.x;
      peak[r] = best * scale;
      slope[r] = scale * (8 * 0x1p-24f);
      offset[r] = fmaf(-best, slope[r], TOP_CODE * 0x1p-24f);
    }
    value_scale = scales.y;
    scales = __ldg(tile_scales + tile + 1);  // Each head has one spare entry.

    auto codes = [&](int i) {
      const int r = i / 2 % 2;
      return to_codes(fmaf(x[i], slope[r], offset[r]), fmaf(x[i + 1], slope[r], offset[r]));
    };
    // The values are stored in the order in which this packs the keys.
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      const int first = i / 2 * 8 + i % 2 * 2;
      weights[i] = __byte_perm(codes(first), codes(first + 4), 0x6420);
    }

    if (__any_sync(~0u, max(peak[0] - reference[0], peak[1] - reference[1]) > HEADROOM)) move_reference(peak);
    UNROLL for (int r = 0; r < 2; r++) tile_weight[r] = exp2_fast(peak[r] - reference[r]);
  }

  DEVICE void move_reference(const float (&peak)[2]) {
    float fade[2];
    UNROLL for (int r = 0; r < 2; r++) {
      fade[r] = exp2_fast(min(reference[r] - peak[r], 0.0f));
      reference[r] = max(reference[r], peak[r]);
      sum[r] *= fade[r];
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) out[i] *= fade[i / 2 % 2];
  }

  DEVICE void start_values(u32 address) {
    UNROLL for (int i = 0; i < KEYS / 8; i++) pin(weights[i]);
    mma_begin();
    const u64 tile = matrix_descriptor<128>(address);
    UNROLL for (int step = 0; step < KEYS / 32; step++)
      multiply_values(product, weights + 4 * step, advanced(tile, 32 * step), step > 0);
    mma_commit();
  }

  template <int LATER>
  DEVICE void wait_values() {
    mma_wait<LATER>(product);
  }

  DEVICE void collect() {
    const float factor[2] = {tile_weight[0] * value_scale, tile_weight[1] * value_scale};
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) {
      out[i] = fmaf(product[i], factor[i / 2 % 2], out[i]);
      pin(out[i]);  // Keeps this ahead of the wait for the next logits.
    }
    UNROLL for (int r = 0; r < 2; r++) sum[r] = fmaf(product[HEAD_DIM / 2 + 2 * r], tile_weight[r], sum[r]);
  }

  DEVICE float total(int r) const { return sum[r]; }
};
