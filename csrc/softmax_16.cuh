// The arithmetic of 16-bit attention. Element i of an accumulator is in the thread's row i / 2 % 2.
#pragma once

DEFINE_MMA(multiply_keys, "m64n128k16" TYPES_16, REGISTERS, float, "f", 64, ", 1, 1, 0")
DEFINE_MMA(multiply_keys, "m64n128k16" TYPES_16, SHARED, float, "f", 64, ", 1, 1, 0, 0")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n128k16" TYPES_16, REGISTERS, float, "f", 64, ", 1, 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n64k16" TYPES_16, REGISTERS, float, "f", 32, ", 1, 1, 1")
#endif

using Logit = float;
constexpr bool VALUES_TRANSPOSED = false;
constexpr int SLOT_SUFFIX_BYTES = 0;

DEVICE void fill_slot_suffix(char*) {}

struct Softmax {
  // Weights are relative to a reference logit that moves only when one would pass 2^HEADROOM, which fp16 still holds.
  // That is rare, so most tiles need no row maximum and no rescaling.
  static constexpr float HEADROOM = 12;

  float out[HEAD_DIM / 2] = {}, reference[2] = {}, sum[2] = {}, scale;
  u32 weights[KEYS / 4];

  DEVICE Softmax(float logit_scale, const float*, const float2*, int, int, int, int) : scale(logit_scale) {}

  // Turns logits into weights, in place. Of the FIRST tile, only `present` keys exist.
  template <bool FIRST>
  DEVICE void weigh(float (&x)[KEYS / 2], int present) {
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (FIRST && i / 4 * 8 + i % 2 >= present - (int)threadIdx.x % 4 * 2) x[i] = MINUS_INFINITY;
    // As integers, positive floats keep their order and negative ones stay below them. Integers have a three-way max.
    int top[2] = {};
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      const int r = i / 2 % 2;
      x[i] = fmaf(x[i], scale, -reference[r]);
      x[i + 1] = fmaf(x[i + 1], scale, -reference[r]);
      top[r] = max(top[r], max(__float_as_int(x[i]), __float_as_int(x[i + 1])));
    }
    if (FIRST || __any_sync(~0u, max(top[0], top[1]) > __float_as_int(HEADROOM))) move_reference(x, FIRST);
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      x[i] = exp2_fast(x[i]);
      sum[i / 2 % 2] += x[i];
      pin(x[i]);  // Keeps this ahead of the wait for the values.
    }
  }

  DEVICE void pack(const float (&x)[KEYS / 2]) {
    UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i] = pack_16_bit<FP16>(x[2 * i], x[2 * i + 1]);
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
    if (first) return;
    wait_values();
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

  DEVICE void wait_values() { mma_wait<0>(out); }

  DEVICE void collect() {}

  DEVICE float total(int r) const { return quad_sum(sum[r]); }
};
