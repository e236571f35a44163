// The arithmetic of 16-bit attention. Element i of an accumulator is in the thread's row i / 2 % 2.
#pragma once

#if FP16
#define TYPES ".f32.f16.f16"
#else
#define TYPES ".f32.bf16.bf16"
#endif
DEFINE_MMA(multiply_keys, "m64n128k16" TYPES, float, "f", 64, ", 1, 1, 0")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n128k16" TYPES, float, "f", 64, ", 1, 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n64k16" TYPES, float, "f", 32, ", 1, 1, 1")
#endif

using Logit = float;
#define ABSENT __int_as_float(0xff800000)
constexpr bool VALUES_TRANSPOSED = false, ONE_PRODUCT_AT_A_TIME = CONSUMERS == 3;
constexpr int SLOT_SUFFIX_BYTES = 0;

DEVICE void fill_slot_suffix(char*) {}

struct Softmax {
  // Weights are relative to a reference logit that moves only when one would pass 2^HEADROOM, which fp16 still holds.
  // That is rare, so most tiles need no row maximum and no rescaling.
  static constexpr float HEADROOM = 12;

  float out[HEAD_DIM / 2] = {}, reference[2] = {}, sum[2] = {}, scale;
  u32 weights[KEYS / 4];

  DEVICE Softmax(float logit_scale, const float*, const float2*, int, int, int, int) : scale(logit_scale) {}

  DEVICE void weigh(float (&x)[KEYS / 2], int tile) {
    // As integers, positive floats keep their order and negative ones stay below them. Integers have a three-way max.
    int top[2] = {};
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      const int r = i / 2 % 2;
      x[i] = fmaf(x[i], scale, -reference[r]);
      x[i + 1] = fmaf(x[i + 1], scale, -reference[r]);
      top[r] = max(top[r], max(__float_as_int(x[i]), __float_as_int(x[i + 1])));
    }
    if (__any_sync(~0u, tile == 0 || max(top[0], top[1]) > __float_as_int(HEADROOM))) move_reference(x, tile == 0);
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      const float low = exp2_fast(x[i]), high = exp2_fast(x[i + 1]);
      sum[i / 2 % 2] += low + high;
      weights[i / 2] = pack_16_bit<FP16>(low, high);
    }
  }

  DEVICE void move_reference(float (&x)[KEYS / 2], bool first) {
    float rise[2] = {x[0], x[2]}, fade[2];
    UNROLL for (int i = 0; i < KEYS / 2; i++) rise[i / 2 % 2] = max(rise[i / 2 % 2], x[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      rise[r] = quad_max(first ? rise[r] : max(rise[r], 0.0f));
      reference[r] += rise[r];
      fade[r] = exp2_fast(-max(rise[r], 0.0f));
      sum[r] *= fade[r];
    }
    UNROLL for (int i = 0; i < KEYS / 2; i++) x[i] -= rise[i / 2 % 2];
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) out[i] *= fade[i / 2 % 2];
  }

  DEVICE void start_values(u32 address) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) pin(out[i]);
    UNROLL for (int i = 0; i < KEYS / 4; i++) pin(weights[i]);
    mma_begin();
    const u64 tile = matrix_descriptor<128>(address, KEYS * 128);
    UNROLL for (int step = 0; step < KEYS / 16; step++)
      multiply_values(out, weights + 4 * step, advanced(tile, step * 16 * 128), true);
    mma_commit();
  }

  template <int LATER>
  DEVICE void wait_values() {
    mma_wait<LATER>(out);
  }

  DEVICE void collect() {}

  DEVICE float total(int r) const { return quad_sum(sum[r]); }
};
