// The arithmetic of 8-bit attention: INT8 queries and keys, E4M3 weights and values.
// Element i of an accumulator is in the thread's row i / 2 % 2.
//
// - Weights are scaled to each tile's own maximum, so a peak elsewhere in the row cannot flush a tile to zero.
// - An E4M3 code is close to linear in the logarithm of its value, so the code comes from the logit by one
//   integer multiply-add. An exponential per weight would take as long as both products together.
// - Keys are stored so that each lane of a quad gets 64 consecutive ones, which have a scale of their own.
// - Rows of ones below the values make the tensor cores sum the weights, exactly as they were rounded.
// - FP8 products accumulate with about 14 bits, so each tile's product is added to the output in fp32.
#pragma once

static_assert(KEYS == 256 && CLUSTER == 2, "each block of a cluster fetches one panel of 128 values");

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
    ((u64*)(slot + threadIdx.x / 128 * VALUE_PANEL_BYTES + HEAD_DIM * 128))[threadIdx.x % 128] = 0x3838383838383838;  // Ones.
}

// Four numbers, each limited to 0 .. 255, as bytes from the lowest up.
DEVICE u32 pack_bytes(int a, int b, int c, int d) {
  u32 four;
  asm("cvt.pack.sat.u8.s32.b32 %0, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "=&r"(four) : "r"(a), "r"(b), "r"(c), "r"(d));
  return four;
}

struct Softmax {
  // The reference moves only when a tile's peak is this many powers of two above it.
  static constexpr float HEADROOM = 32;
  // The largest finite code. Its value also lies as far above the logarithmic line as the average code's does.
  static constexpr float TOP_CODE = 126;
  // Keeps the slope within 32 bits. Logits that reach it are in the thousands, and only their maximum counts.
  static constexpr float LARGEST_SCALE = 0.06f;

  float out[HEAD_DIM / 2] = {}, sum[2] = {}, reference[2] = {-3e38f, -3e38f}, query_scale[2];
  float product[HEAD_DIM / 2 + 4], weight[2], value_scale;
  float2 coming;  // The next tile's scales, of keys and of values.
  const float2* scales;
  u32 weights[KEYS / 8];

  DEVICE Softmax(float logit_scale, const float* query_scales, const float2* tile_scales, int head, int query, int queries, int tiles)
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
    UNROLL for (int i = 8; i < KEYS / 2; i += 2) top[i / 2 % 4] = max(top[i / 2 % 4], max(x[i], x[i + 1]));

    // code = (x * slope + offset) / 2^32, at 8 codes per power of two.
    float peak[2], fs[2], fo[2];
    int slope[2];
    i64 offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float scale = min(query_scale[r] * coming.x, LARGEST_SCALE);
      peak[r] = quad_max(absent(0) ? MINUS_INFINITY : max(top[r], top[r + 2]) * scale);
      fs[r] = scale * 0x1p-21f, fo[r] = fmaf(peak[r], -0x1p-21f, TOP_CODE * 0x1p-24f);
      slope[r] = scale * 0x1p35f;
      offset[r] = fmaf(peak[r], -0x1p35f, (TOP_CODE + 0.5f) * 0x1p32f);
    }
    value_scale = coming.y;
    coming = __ldg(scales -= 4);  // Each head's scales start with a spare tile.

    // The values are stored in the order in which this packs the keys.
    auto code = [&](int i) { return absent(i) ? 0 : (int)((i64)x[i] * slope[i / 2 % 2] + offset[i / 2 % 2] >> 32); };
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      const int first = i / 2 * 8 + i % 2 * 2;
      if (FLOATS) {
        auto f = [&](int j) { return absent(j) ? 0.0f : fmaf(x[j], fs[j / 2 % 2], fo[j / 2 % 2]); };
        auto two = [&](int j) { u32 pair; asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(f(j + 1)), "f"(f(j))); return pair; };
        weights[i] = __byte_perm(two(first), two(first + 4), 0x6420);
      } else weights[i] = pack_bytes(code(first), code(first + 1), code(first + 4), code(first + 5));
      pin(weights[i]);
    }

    if (FIRST || __any_sync(~0u, max(peak[0] - reference[0], peak[1] - reference[1]) > HEADROOM)) move_reference(peak);
    UNROLL for (int r = 0; r < 2; r++) weight[r] = exp2_fast(peak[r] - reference[r]);
  }

  DEVICE void move_reference(const float (&peak)[2]) {
    UNROLL for (int r = 0; r < 2; r++) {
      const float fade = exp2_fast(min(reference[r] - peak[r], 0.0f));
      reference[r] = max(reference[r], peak[r]);
      sum[r] *= fade;
      UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) out[i / 2 * 4 + 2 * r + i % 2] *= fade;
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
  DEVICE void finish_values() {
    mma_wait<LATER>(product);
    const float factor[2] = {weight[0] * value_scale, weight[1] * value_scale};
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) {
      out[i] = fmaf(product[i], factor[i / 2 % 2], out[i]);
      pin(out[i]);
    }
    UNROLL for (int r = 0; r < 2; r++) sum[r] = fmaf(product[HEAD_DIM / 2 + 2 * r], weight[r], sum[r]);
  }

  DEVICE float total(int r) const { return sum[r]; }
};
