// Persistent linear layers for sm_90a, in 16 bits or FP8, with what follows them done on the way out.
//
// A block's tile is 128 tokens of one row by COLUMNS outputs, and the blocks of a cluster share the weights. Its two
// consumer warpgroups either split each tile, or ALTERNATE whole tiles so that one's epilogue hides behind the other's
// products. The loader permutes the weights' rows as it describes them, so each thread ends up with runs of 8 outputs.
//
// Set by the loader: BITS (16 or 8), FP16, EPILOGUE, COLUMNS, ALTERNATE, CLUSTER, SLOTS.
#include "ring.cuh"

enum { STORE, GELU, ADD, MEASURE };

constexpr int TOKENS = 128, TOKEN_BYTES = TOKENS * 128, WEIGHT_BYTES = COLUMNS * 128;
constexpr int HALVES = ALTERNATE ? 2 : 1;  // Of a tile's tokens, per warpgroup.
constexpr int OUT_BYTES = BITS == 8 && EPILOGUE == GELU ? 1 : 2;
using Ring = RingOf<TOKEN_BYTES + WEIGHT_BYTES>;

#if BITS == 8
#define DEFINE_PRODUCT(n, count) DEFINE_MMA(multiply, "m64n" #n "k32.f32.e4m3.e4m3", SHARED, float, "f", count, ", 1, 1")
#else
#define DEFINE_PRODUCT(n, count) DEFINE_MMA(multiply, "m64n" #n "k16" TYPES_16, SHARED, float, "f", count, ", 1, 1, 0, 0")
#endif
DEFINE_PRODUCT(192, 96)
DEFINE_PRODUCT(256, 128)

struct Problem {
  char* out;                  // [rows, tokens, outputs]
  const uint4* bias;          // 16-bit, or null.
  const float* weight_scales;  // FP8 only, as the next two.
  const float* token_sizes;   // Every token's scale, then every token's length.
  const float* reach;         // See Fp8Affine.
  float* out_sizes;           // GELU in FP8: each token's scale. MEASURE: its sum of squares per 64 outputs.
  const float* gate;          // ADD: a factor per row and output, or null.
  i64 gate_stride;
  int rows, tokens, outputs, depth_steps, tiles_per_row;
  int weights_per_row;  // Outputs, if every row has its own weights; otherwise 0.
  int band;             // Clusters' worth of tokens that pass over the weights together, and stay in the L2 cache.
};

struct Tile {
  int row, token, column;
  bool exists, is_last;

  // The block's `number`th tile.
  DEVICE Tile(const Problem& p, int number) {
    const int across = (p.outputs + COLUMNS - 1) / COLUMNS, down = (p.rows * p.tiles_per_row + CLUSTER - 1) / CLUSTER;
    const int index = (blockIdx.x + number * gridDim.x) / CLUSTER;
    const int top = index / (p.band * across) * p.band, within = index % (p.band * across);
    const int height = max(1, min(p.band, down - top));
    const int tile = (top + within % height) * CLUSTER + blockIdx.x % CLUSTER;
    exists = index < down * across, is_last = index + gridDim.x / CLUSTER >= down * across;
    row = tile / p.tiles_per_row, token = tile % p.tiles_per_row * TOKENS, column = within / height * COLUMNS;
  }
};

DEVICE void produce(const Problem& p, const TensorMap& tokens, const TensorMap& weights, Ring ring) {
  const int rank = blockIdx.x % CLUSTER;
  for (int number = 0;; number++) {
    const Tile tile(p, number);
    if (!tile.exists) return;
    const int run = (tile.row * p.weights_per_row + tile.column + rank * (COLUMNS / CLUSTER)) / 32;
    for (int step = 0; step < p.depth_steps; step++) {
      const Ring at = ring.next_to_fill(TOKEN_BYTES + WEIGHT_BYTES);
      const int depth = step * (1024 / BITS);
      copy_box<1>(at.tile(), tokens, at.full(), depth, tile.token, tile.row, 0, 0);
      copy_box<CLUSTER>(at.tile() + TOKEN_BYTES + rank * (WEIGHT_BYTES / CLUSTER), weights, at.full(), depth, 0, 0, 0, run);
    }
  }
}

// Eight outputs are `product * factor + offset`, before the token's own scale.
DEVICE void load_columns(const Problem& p, int row, int column, float (&factor)[8], float (&offset)[8]) {
  const uint4 bias = p.bias ? __ldg(p.bias + column / 8) : uint4{};
  const u32 pairs[4] = {bias.x, bias.y, bias.z, bias.w};
  UNROLL for (int i = 0; i < 8; i++) factor[i] = 1, offset[i] = unpack_16_bit<FP16>(pairs[i / 2], i % 2);
  if (BITS == 8) load_8(factor, p.weight_scales + column);
  if (EPILOGUE == ADD && p.gate) {
    float gate[8];
    load_8(gate, p.gate + row * p.gate_stride + column);
    UNROLL for (int i = 0; i < 8; i++) factor[i] *= gate[i], offset[i] *= gate[i];
  }
}

// GELU's tanh form, times 2 * `half_scale`.
DEVICE float gelu(float x, float half_scale) {
  float t = x * fmaf(x * x, 0.0356774081f, 0.7978845608f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(t));
  return fmaf(x * half_scale, t, x * half_scale);
}

DEVICE void write_8(char* to, const float (&y)[8]) {
  if constexpr (OUT_BYTES == 1) {
    *(uint2*)to = {pack_e4m3(y[0], y[1], y[2], y[3]), pack_e4m3(y[4], y[5], y[6], y[7])};
  } else {
    const uint4 pairs = {pack_16_bit<FP16>(y[0], y[1]), pack_16_bit<FP16>(y[2], y[3]), pack_16_bit<FP16>(y[4], y[5]),
                         pack_16_bit<FP16>(y[6], y[7])};
    // Each element is added to once, so the result does not depend on any order.
    if (EPILOGUE == ADD) add_16_bit<FP16>(to, pairs);
    else *(uint4*)to = pairs;
  }
}

// This thread has tokens `first`, `first + 8` and, with two halves, the same 64 further on.
DEVICE void finish(const Problem& p, const Tile& tile, int first, const float (&products)[HALVES][COLUMNS / 2]) {
  if (tile.row >= p.rows) return;
  const i64 token = (i64)tile.row * p.tokens + first;
  const int column = tile.column + threadIdx.x % 4 * 8;
  auto ahead = [](int r) { return r / 2 * 64 + r % 2 * 8; };
  auto present = [&](int r) { return first + ahead(r) < p.tokens; };

  float scale[2 * HALVES], half_scale[2 * HALVES], squares[2 * HALVES] = {};
  UNROLL for (int r = 0; r < 2 * HALVES; r++) {
    scale[r] = BITS == 8 && present(r) ? __ldg(p.token_sizes + token + ahead(r)) : 1;
    half_scale[r] = 0.5f;
    if (OUT_BYTES == 1 && present(r)) {
      const float length = __ldg(p.token_sizes + (i64)p.rows * p.tokens + token + ahead(r));
      const float out_scale = (length * __ldg(p.reach) + __ldg(p.reach + 1) + 1e-12f) * (1.0f / 448);
      if (column == 0) p.out_sizes[token + ahead(r)] = out_scale;
      half_scale[r] = __fdividef(0.5f, out_scale);
    }
  }

  char* out = p.out + (token * p.outputs + column) * OUT_BYTES;
  UNROLL for (int run = 0; run < COLUMNS / 32; run++) {
    if (tile.column + 32 * run >= p.outputs) break;
    float factor[8], offset[8];
    load_columns(p, tile.row, column + 32 * run, factor, offset);
    UNROLL for (int r = 0; r < 2 * HALVES; r++) {
      float y[8];
      UNROLL for (int i = 0; i < 8; i++) {
        y[i] = fmaf(products[r / 2][16 * run + i / 2 * 4 + r % 2 * 2 + i % 2] * scale[r], factor[i], offset[i]);
        if (EPILOGUE == GELU) y[i] = gelu(y[i], half_scale[r]);
        if (EPILOGUE == MEASURE) squares[r] = fmaf(y[i], y[i], squares[r]);
      }
      if (present(r)) write_8(out + (ahead(r) * p.outputs + 32 * run) * OUT_BYTES, y);
      if (EPILOGUE == MEASURE && run % 2) {
        const float sum = quad_sum(squares[r]);
        if (present(r) && column == tile.column) p.out_sizes[((token + ahead(r)) * p.outputs + column) / 64 + run / 2] = sum;
        squares[r] = 0;
      }
    }
  }
}

// Asks for what the epilogue will touch, so that it arrives during the products.
DEVICE void prefetch(const Problem& p, const Tile& tile, int first) {
  if (tile.row >= p.rows) return;
  const int column = min(tile.column + (int)threadIdx.x % 8 * 32, p.outputs - 32);
  if (p.bias) prefetch_l1(p.bias + column / 8);
  if (BITS == 8) prefetch_l1(p.weight_scales + column);
  if (EPILOGUE == ADD && p.gate) prefetch_l1(p.gate + tile.row * p.gate_stride + column);
  UNROLL for (int r = 0; r < 2 * HALVES; r++) {
    const i64 token = (i64)tile.row * p.tokens + min(first + r / 2 * 64 + r % 2 * 8, p.tokens - 1);
    const int line = min(tile.column + (int)threadIdx.x % 4 * 64, min(tile.column + COLUMNS, p.outputs) - 32);
    if (BITS == 8) prefetch_l1(p.token_sizes + token);
    if (EPILOGUE == ADD) prefetch_l2(p.out + (token * p.outputs + line) * 2);
  }
}

DEVICE void consume(const Problem& p, Ring ring, int group) {
  const int top = ALTERNATE ? 0 : 64 * group;
  if (ALTERNATE) ring.skip(group * p.depth_steps);
  for (int number = ALTERNATE ? group : 0;; number += HALVES) {
    const Tile tile(p, number);
    if (!tile.exists) return;
    const int first = tile.token + top + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    if (ALTERNATE && number > 0) named_barrier_wait(1 + group, 256);

    float products[HALVES][COLUMNS / 2];
    auto start_step = [&](bool accumulate) {
      const Ring at = ring.next_to_read();
      const u64 tokens = matrix_descriptor<128>(at.tile() + top * 128), weights = matrix_descriptor<128>(at.tile() + TOKEN_BYTES);
      mma_begin();
      UNROLL for (int part = 0; part < 4; part++)
        UNROLL for (int half = 0; half < HALVES; half++)
          multiply(products[half], advanced(tokens, half * 64 * 128 + 32 * part), advanced(weights, 32 * part), accumulate || part);
      mma_commit();
      return at;
    };
    Ring before = start_step(false);
    for (int step = 1; step < p.depth_steps; step++) {
      const Ring at = start_step(true);
      mma_wait<1>();
      before.release();
      before = at;
      if (step == max(1, p.depth_steps - 8)) prefetch(p, tile, first);
    }
    if (ALTERNATE && !tile.is_last) named_barrier_arrive(2 - group, 256);
    UNROLL for (int half = 0; half < HALVES; half++) mma_wait<0>(products[half]);
    before.release();
    if (ALTERNATE) ring.skip(p.depth_steps);
    finish(p, tile, first, products);
  }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
    linear(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap weights, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  ring.open(ALTERNATE ? 4 : 8);
  specialise<2, 232>([&] { produce(p, tokens, weights, ring); }, [&](int group) { consume(p, ring, group); });
}
