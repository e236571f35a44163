// The arithmetic of 8-bit attention: INT8 queries and keys, E4M3 weights and values.
// Element i of an accumulator is in the thread's row i / 2 % 2.
//
// - Weights are scaled to each tile's own maximum, so a peak elsewhere in the row cannot flush a tile to zero.
// - An E4M3 code is close to linear in the logarithm of its value, so the code comes from the logit by one
//   multiply-add. An exponential per weight would take as long as both products together.
// - Keys are stored so that each lane of a quad gets 64 consecutive ones, which have a scale of their own.
// - Rows of ones below the values make the tensor cores sum the weights, exactly as they were rounded.
// - FP8 products accumulate with about 14 bits, so each tile's product is added to the output in fp32.
#pragma once

DEFINE_MMA(multiply_keys, "m64n256k32.s32.s8.s8", REGISTERS, int, "r", 128, "")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n136k32.f32.e4m3.e4m3", REGISTERS, float, "f", 68, ", 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n72k32.f32.e4m3.e4m3", REGISTERS, float, "f", 36, ", 1, 1")
#endif

using Logit = int;
constexpr bool VALUES_TRANSPOSED = true, FEW_REGISTERS = true;
constexpr int VALUE_PANEL_BYTES = (HEAD_DIM + 8) * 128, EXTRA_VALUE_BYTES = 8 * KEYS;

DEVICE void prepare_value_slot(char* slot) {
  if (threadIdx.x < EXTRA_VALUE_BYTES / 8)
    ((u64*)(slot + threadIdx.x / 128 * VALUE_PANEL_BYTES + HEAD_DIM * 128))[threadIdx.x % 128] =
        0x3838383838383838;  // Ones.
}

// Rounds x * 2^24 to a whole number of at least 0, for two values: these are the bits of a subnormal fp16.
DEVICE u32 to_codes(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

struct Softmax {
  // The reference moves only when a tile's peak is this many powers of two above it.
  static constexpr float HEADROOM = 32;
  // The largest finite code. Its value also lies as far above the logarithmic line as the average code's does.
  static constexpr float TOP_CODE = 126;
  // Keeps rounding from passing the top code. Logits that reach it are in the hundreds, and only their peak counts.
  static constexpr float LARGEST_SCALE = 0.03f;

  float out[HEAD_DIM / 2] = {}, sum[2] = {}, reference[2] = {-3e38f, -3e38f}, query_scale[2];
  float product[HEAD_DIM / 2 + 4], weight[2], value_scale;
  float2 coming;  // The next tile's scales, of keys and of values.
  const float2* scales;
  u32 weights[KEYS / 8];

  DEVICE Softmax(float logit_scale, const float* query_scales, const float2* tile_scales, int head, int query,
                 int queries, int tiles)
      : scales(tile_scales + ((i64)head * (tiles + 1) + tiles) * 4 + threadIdx.x % 4) {
    UNROLL for (int r = 0; r < 2; r++)
      query_scale[r] = logit_scale * __ldg(query_scales + (i64)head * queries + min(query + 8 * r, queries - 1));
    coming = __ldg(scales);
  }

  // Of the FIRST tile, only `present` keys exist.
  template <bool FIRST>
  DEVICE void weigh(int (&x)[KEYS / 2], int present) {
    auto absent = [&](int i) { return FIRST && i / 4 * 2 + i % 2 >= present - (int)threadIdx.x % 4 * (KEYS / 4); };
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (absent(i)) x[i] = x[i & 2];
    int top[4] = {max(x[0], x[1]), max(x[2], x[3]), max(x[4], x[5]), max(x[6], x[7])};
    UNROLL for (int i = 8; i < KEYS / 2; i += 2)
      top[i / 2 % 4] = max(top[i / 2 % 4], max(x[i], x[i + 1]));

    // code * 2^-24 = logit * slope + offset, at 8 codes per power of two.
    float peak[2], slope[2], offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float scale = min(query_scale[r] * coming.x, LARGEST_SCALE);
      peak[r] = quad_max(absent(0) ? MINUS_INFINITY : max(top[r], top[r + 2]) * scale);
      slope[r] = scale * (8 * 0x1p-24f);
      offset[r] = fmaf(slope[r], -0x1.8p23f, fmaf(peak[r], -8 * 0x1p-24f, TOP_CODE * 0x1p-24f));
    }
    // Added to the bits of 1.5 * 2^23, a logit becomes a float. Multiplying by a 1 that the compiler cannot see puts
    // that on the multiply-add pipe, since conversions, maxima and packing all queue for the other one.
    const int one = gridDim.y;
    value_scale = coming.y;
    coming = __ldg(scales -= 4);  // Each head's scales start with a spare tile.

    // The values are stored in the order in which this packs the keys.
    auto code = [&](int i) {
      if (absent(i)) return 0.0f;
      return fmaf(__int_as_float(x[i] * one + 0x4b400000), slope[i / 2 % 2], offset[i / 2 % 2]);
    };
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      const int first = i / 2 * 8 + i % 2 * 2;
      weights[i] =
          __byte_perm(to_codes(code(first), code(first + 1)), to_codes(code(first + 4), code(first + 5)), 0x6420);
      pin(weights[i]);
    }

    if (FIRST || __any_sync(~0u, max(peak[0] - reference[0], peak[1] - reference[1]) > HEADROOM)) move_reference(peak);
    UNROLL for (int r = 0; r < 2; r++)
      weight[r] = exp2_fast(peak[r] - reference[r]);
  }

  DEVICE void move_reference(const float (&peak)[2]) {
    UNROLL for (int r = 0; r < 2; r++) {
      const float fade = exp2_fast(min(reference[r] - peak[r], 0.0f));
      reference[r] = max(reference[r], peak[r]);
      sum[r] *= fade;
      UNROLL for (int i = 0; i < HEAD_DIM / 4; i++)
        out[i / 2 * 4 + 2 * r + i % 2] *= fade;
    }
  }

  DEVICE void start_values(u32 address) {
    mma_begin();
    UNROLL for (int step = 0; step < KEYS / 32; step++) {
      const u64 b = advanced(matrix_descriptor<128>(address), step / 4 * VALUE_PANEL_BYTES + step % 4 * 32);
      multiply_values(product, weights + 4 * step, b, step > 0);
    }
    mma_commit();
  }

  template <int LATER>
  DEVICE void wait_values() {
    mma_wait<LATER>(product);
  }

  DEVICE void collect() {
    const float factor[2] = {weight[0] * value_scale, weight[1] * value_scale};
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) {
      out[i] = fmaf(product[i], factor[i / 2 % 2], out[i]);
      pin(out[i]);
    }
    UNROLL for (int r = 0; r < 2; r++)
      sum[r] = fmaf(product[HEAD_DIM / 2 + 2 * r], weight[r], sum[r]);
  }

  DEVICE float total(int r) const { return sum[r]; }
};
