// The arithmetic of 8-bit attention: INT8 queries and keys, E4M3 weights and values.
// Element i of an accumulator is in the thread's row i / 2 % 2.
//
// - Weights are scaled to each tile's own maximum, so a peak elsewhere in the row cannot flush a tile to zero.
// - An E4M3 code is close to linear in the logarithm of its value, so the code comes from the logit by one
//   multiply-add. An exponential per weight would take as long as both products together.
// - Logits lose their low 8 bits, which are mostly rounding noise, so that each instruction handles two. The quantiser
//   limits the lengths of queries and keys, which keeps any two such logits within 2047 of each other.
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

// As the bits of an fp16, a whole number up to 2047 stands for itself times 2^-24, and a negative one for NaN or less
// than -32,000. So this is `steps * slope + offset` for two whole numbers, rounded to whole numbers of at least 0.
DEVICE u32 to_codes(u32 steps, u32 slope, u32 offset) {
  asm("fma.rn.sat.f16x2 %0, %0, %1, %2;" : "+r"(steps) : "r"(slope), "r"(offset));
  return steps;
}

// Clamping the sum here as well would use a busier pipe, and be 10% slower.
DEVICE u32 add_pairs(u32 a, u32 b) {
  asm("add.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 max_pairs(u32 a, u32 b) {
  asm("max.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

struct Softmax {
  // The reference moves only when a tile's peak is this many powers of two above it.
  static constexpr float HEADROOM = 32;
  // The largest finite code. Its value also lies as far above the logarithmic line as the average code's does.
  static constexpr float TOP_CODE = 126;
  // Adding this rounds to a whole number, which is then in the low bits.
  static constexpr float WHOLE = 0x1.8p23f;

  float out[HEAD_DIM / 2] = {}, sum[2] = {}, reference[2] = {-3e38f, -3e38f}, query_scale[2];
  float product[HEAD_DIM / 2 + 4], weight[2], value_scale;
  float per_step[2], codes_per_step[2], steps_bits[2], inverse_steps[2];
  float2 coming;  // The next tile's scales, of keys and of values.
  const float2* scales;
  u32 weights[KEYS / 8];

  DEVICE Softmax(float logit_scale, const float* query_scales, const float2* tile_scales, int head, int query,
                 int queries, int tiles)
      : scales(tile_scales + ((i64)head * (tiles + 1) + tiles) * 4 + threadIdx.x % 4) {
    UNROLL for (int r = 0; r < 2; r++)
      query_scale[r] = 256 * logit_scale * __ldg(query_scales + (i64)head * queries + min(query + 8 * r, queries - 1));
    coming = __ldg(scales);
  }

  // The part of `weigh` that needs no logits, to be done while their product runs. That saves 4% of the cycles.
  // It returns zero, but ptxas cannot tell, and so cannot put this off until after the result's first use.
  DEVICE u32 prepare() {
    UNROLL for (int r = 0; r < 2; r++) {
      per_step[r] = query_scale[r] * coming.x;
      codes_per_step[r] = min(8 * per_step[r], TOP_CODE);
      steps_bits[r] = min(fmaf(TOP_CODE, inverse_fast(codes_per_step[r]), WHOLE + 1), WHOLE + 2047);
      inverse_steps[r] = inverse_fast(steps_bits[r] - WHOLE);
      pin(per_step[r]), pin(codes_per_step[r]), pin(steps_bits[r]), pin(inverse_steps[r]);
    }
    value_scale = coming.y;
    coming = __ldg(scales -= 4);  // Each head's scales start with a spare tile.
    const u32 zero = gridDim.y - 1;
    return (__float_as_uint(inverse_steps[0]) | __float_as_uint(inverse_steps[1])) & zero;
  }

  // Of the FIRST tile, only `present` keys exist. The others are copies of the last, so they do not move a maximum.
  template <bool FIRST>
  DEVICE void weigh(int (&x)[KEYS / 2], int present) {
    u32 pairs[KEYS / 4], top[4];  // Pair i is in row i % 2.
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      pairs[i] = __byte_perm(x[2 * i], x[2 * i + 1], 0x6521);
      top[i % 4] = i < 4 ? pairs[i] : max_pairs(top[i % 4], pairs[i]);
    }
    if (FIRST) prepare();

    // A logit becomes its steps above a floor, and those a code. The offset can only be a whole code, so the slope
    // makes up the rest, and the line is exact where it counts: at this lane's highest logit.
    float peak[2];
    u32 lift[2], slope[2], offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 both = max_pairs(top[r], top[r + 2]);
      const int highest = (int)max_pairs(both, both << 16) >> 16;
      const float own_peak = (highest + 0.5f) * per_step[r];
      peak[r] = quad_max(own_peak);
      const float code = fmaf(own_peak - peak[r], 8, TOP_CODE);
      const float steps = steps_bits[r] - WHOLE, floor_code = fmaf(-steps, codes_per_step[r], code) + WHOLE - WHOLE;
      const float exact = (code - floor_code) * inverse_steps[r];
      lift[r] = __byte_perm(__float_as_uint(steps_bits[r]) - highest, 0, 0x1010);
      slope[r] = pack_16_bit<true>(exact, exact);
      offset[r] = pack_16_bit<true>(floor_code * 0x1p-24f, floor_code * 0x1p-24f);
    }

    // The values are stored in the order in which this packs the keys.
    auto codes = [&](int i) { return to_codes(add_pairs(pairs[i], lift[i % 2]), slope[i % 2], offset[i % 2]); };
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      weights[i] = __byte_perm(codes(i / 2 * 4 + i % 2), codes(i / 2 * 4 + i % 2 + 2), 0x6420);
      const int existing = present - (int)threadIdx.x % 4 * (KEYS / 4) - i / 2 * 4;
      if (FIRST) weights[i] &= __funnelshift_lc(~0u, 0, 8 * max(existing, 0));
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

  DEVICE void gather_sums() {}

  // The channels of the values are stored so that each thread ends up with runs of 16.
  DEVICE void store(char* vector, int r, float factor) const {
    factor /= sum[r];
    UNROLL for (int run = 0; run < HEAD_DIM / 64; run++) {
      auto y = [&](int i) { return out[32 * run + i / 2 * 4 + 2 * r + i % 2] * factor; };
      auto two = [&](int i) { return pack_16_bit<FP16>(y(i), y(i + 1)); };
      auto four = [&](int i) { return pack_e4m3(y(i), y(i + 1), y(i + 2), y(i + 3)); };
      uint4* to = (uint4*)vector + (4 * run + threadIdx.x % 4) * OUT_BYTES;
      if (OUT_BYTES == 1) to[0] = {four(0), four(4), four(8), four(12)};
      else to[0] = {two(0), two(2), two(4), two(6)}, to[1] = {two(8), two(10), two(12), two(14)};
    }
  }
};
