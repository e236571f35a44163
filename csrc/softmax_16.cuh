// The arithmetic of 16-bit attention. Element i of an accumulator is in the thread's row i / 2 % 2.
#pragma once

DEFINE_MMA(multiply_keys, "m64n128k16" TYPES_16, REGISTERS, float, "f", 64, ", 1, 1, 0")
#if HEAD_DIM == 128
DEFINE_MMA(multiply_values, "m64n128k16" TYPES_16, REGISTERS, float, "f", 64, ", 1, 1, 1")
#else
DEFINE_MMA(multiply_values, "m64n64k16" TYPES_16, REGISTERS, float, "f", 32, ", 1, 1, 1")
#endif

using Logit = float;
constexpr bool VALUES_TRANSPOSED = false;
constexpr bool FEW_REGISTERS = CONSUMERS == 3;
constexpr int EXTRA_VALUE_BYTES = 0;

DEVICE void prepare_value_slot(char*) {}

// Softmax is the same whatever reference is taken off a row's logits. The maximum is only one that cannot overflow.
// Here a tile is first weighed against the reference as it stands, and again only if its sum shows that to be too low.
// Where the first tile's peaks suit the weights' range, which in bf16 is nearly always, it is zero and costs nothing.
struct Softmax {
  static constexpr float LARGEST_SUM = FP16 ? 0x1p15f : 0x1p80f;
  static constexpr float LOWEST_PEAK = FP16 ? -4 : -64, HIGHEST_PEAK = FP16 ? 10 : 64;

  float out[HEAD_DIM / 2] = {}, reference[2] = {}, sum[2] = {}, scale;
  u32 weights[KEYS / 4];
  bool plain = false;  // In the whole warp, the scale is 1 and the references are 0.

  DEVICE Softmax(float logit_scale, const float*, const float2*, int, int, int, int) : scale(logit_scale) {}

  // Of the FIRST tile, only `present` keys exist.
  template <bool FIRST>
  DEVICE void weigh(float (&x)[KEYS / 2], int present) {
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (FIRST && i / 4 * 8 + i % 2 >= present - (int)threadIdx.x % 4 * 2) x[i] = MINUS_INFINITY;
    float added[2];
    if (!FIRST && plain) exponentiate<true>(x, added);
    else if (!FIRST) exponentiate<false>(x, added);
    if (FIRST || __any_sync(~0u, added[0] + added[1] > LARGEST_SUM)) {
      move_reference<FIRST>(x);
      exponentiate<false>(x, added);
    }
    UNROLL for (int r = 0; r < 2; r++)
      sum[r] += added[r];
  }

  template <bool PLAIN>
  DEVICE void exponentiate(const float (&x)[KEYS / 2], float (&added)[2]) {
    auto weight = [&](int i) { return exp2_fast(PLAIN ? x[i] : fmaf(x[i], scale, -reference[i / 2 % 2])); };
    UNROLL for (int i = 0; i < KEYS / 4; i++)
      weights[i] = pack_16_bit<FP16>(weight(2 * i), weight(2 * i + 1));
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 pair = sum_of<KEYS / 8>(r);
      added[r] = unpack_16_bit<FP16>(pair, 0) + unpack_16_bit<FP16>(pair, 1);
    }
  }

  // A row's next COUNT pairs of weights, added as pairs, which takes half the instructions. In a tree, each weight is
  // rounded only four more times, and the errors of a row's many trees average out.
  template <int COUNT>
  DEVICE u32 sum_of(int first) const {
    if constexpr (COUNT == 1) return weights[first];
    else return add_16_bit<FP16>(sum_of<COUNT / 2>(first), sum_of<COUNT / 2>(first + COUNT));
  }

  template <bool FIRST>
  DEVICE void move_reference(const float (&x)[KEYS / 2]) {
    float top[2] = {x[0], x[2]};
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      top[i / 2 % 2] = max(top[i / 2 % 2], x[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      const float peak = quad_max(top[r]) * scale;
      if (FIRST) {
        reference[r] = peak > LOWEST_PEAK && peak < HIGHEST_PEAK ? 0 : peak;
      } else {
        const float fade = exp2_fast(min(reference[r] - peak, 0.0f));
        reference[r] = max(reference[r], peak);
        sum[r] *= fade;
        UNROLL for (int i = 0; i < HEAD_DIM / 4; i++)
          out[i / 2 * 4 + 2 * r + i % 2] *= fade;
      }
    }
    plain = FIRST && __all_sync(~0u, scale == 1 && reference[0] == 0 && reference[1] == 0);
  }

  DEVICE u32 prepare() { return 0; }  // Only 8 bits have work to do before the logits come.

  DEVICE void start_values(u32 address) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++)
      pin(out[i]);
    UNROLL for (int i = 0; i < KEYS / 4; i++)
      pin(weights[i]);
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

  DEVICE void gather_sums() {
    UNROLL for (int r = 0; r < 2; r++)
      sum[r] = quad_sum(sum[r]);
  }

  DEVICE void store(char* vector, int r, float factor) const {
    factor /= sum[r];
    UNROLL for (int i = 0; i < HEAD_DIM / 8; i++)
      ((u32*)vector)[4 * i + threadIdx.x % 4] =
          pack_16_bit<FP16>(out[4 * i + 2 * r] * factor, out[4 * i + 2 * r + 1] * factor);
  }
};
