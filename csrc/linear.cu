// Persistent linear layers for sm_90a, in 16 bits or FP8, with what follows them done on the way out.
//
// A block's tile is 128 tokens of one row by COLUMNS outputs, and a cluster is ACROSS tiles wide: its blocks share
// weights downwards and tokens across. A block's two consumer warpgroups either split each tile, or ALTERNATE whole
// tiles so that one's epilogue hides behind the other's products. The loader permutes the weights' rows as it describes
// them, so each thread ends up with runs of 8 outputs.
//
// To CONVOLVE, a row is a frame and a tile's tokens are 8 lines of 16 pixels. The depth runs through the taps, for each
// of which the copy engine fetches the tile shifted, with zeros beyond the frame. Taps that lie above each other read
// nearly the same lines, so a step can take a STACK of them from one taller tile.
//
// Set by the loader: BITS (16 or 8), FP16, CONVOLVE, STACK, EPILOGUE, COLUMNS, ALTERNATE, CLUSTER, ACROSS, SLOTS, PANELS,
// and WIDEST_DOWN and WIDEST_ACROSS, the shape of cluster by which both launches of share.cuh number their tiles.
#include "ring.cuh"

enum { STORE, GELU, ADD, MEASURE, HEAD_NORM, RESIDUAL };

constexpr int TOKENS = 128, LINE_BYTES = 16 * 128;
constexpr int TOKEN_BYTES = TOKENS * 128 + (STACK - 1) * LINE_BYTES, WEIGHT_BYTES = COLUMNS * 128;
constexpr int STEP_BYTES = TOKEN_BYTES + STACK * WEIGHT_BYTES;
constexpr int HALVES = ALTERNATE ? 2 : 1;  // Of a tile's tokens, per warpgroup.
constexpr int OUT_BYTES = BITS == 8 && EPILOGUE == GELU ? 1 : 2;
// Each warp has its own scratch ahead of the ring: PANELS boxes of 16 tokens by 64 outputs on their way out, and then
// the tile's factors and offsets.
constexpr int PANEL_ROW_BYTES = 64 * OUT_BYTES, PANEL_BYTES = 16 * PANEL_ROW_BYTES;
constexpr int WARP_PANEL_BYTES = PANELS * PANEL_BYTES, SCRATCH_BYTES = 8 * (WARP_PANEL_BYTES + 8 * COLUMNS);
using Ring = RingOf<STEP_BYTES>;

#if BITS == 8
#define DEFINE_PRODUCT(n, count) \
  DEFINE_MMA(multiply, "m64n" #n "k32.f32.e4m3.e4m3", SHARED, float, "f", count, ", 1, 1")
#else
#define DEFINE_PRODUCT(n, count) \
  DEFINE_MMA(multiply, "m64n" #n "k16" TYPES_16, SHARED, float, "f", count, ", 1, 1, 0, 0")
#endif
DEFINE_PRODUCT(64, 32)
DEFINE_PRODUCT(128, 64)
DEFINE_PRODUCT(192, 96)
DEFINE_PRODUCT(256, 128)

struct Problem {
  const u32* bias;             // 16-bit, or null.
  const float* weight_scales;  // FP8 only, as the next two.
  const float* token_sizes;    // Every token's scale, then every token's length.
  const float* reach;          // See Layer in linear.py.
  float* out_sizes;            // GELU in FP8: each token's scale. MEASURE: its sum of squares per 64 outputs.
  const float* gate;           // ADD: a factor per row and output, or null.
  const float* norm;           // HEAD_NORM: [weight or bias][query or key][64].
  const u32* residual;         // RESIDUAL: 16-bit [rows][height][width][outputs] to add, or null.
  i64 gate_stride;
  float eps;
  float floor;  // RESIDUAL: the least output. Zero makes a ReLU.
  int rows, tokens, outputs, depth_steps, tiles_per_row;
  int rows_per_weights;  // Consecutive rows that share a set of weights.
  int band;              // Clusters' worth of tokens that pass over the weights together, and stay in the L2 cache.
  int across, channel_steps, taps_x, taps_y, padding_x, padding_y;  // CONVOLVE only. `across` is tiles per line.
  int height, width;                                                // Of a frame of outputs.
};

// Where a token is in its frame.
DEVICE int2 pixel_of(const Problem& p, int token) {
  return {token / TOKENS % p.across * 16, token / TOKENS / p.across * 8 + token % TOKENS / 16};
}

struct Tile {
  int row, token, column;
  bool exists, is_last;

  // The block's `number`th tile.
  DEVICE Tile(const Problem& p, const Share& share, int number) {
    // These count the widest clusters.
    const int across = (p.outputs + COLUMNS * WIDEST_ACROSS - 1) / (COLUMNS * WIDEST_ACROSS);
    const int down = (p.rows * p.tiles_per_row + WIDEST_DOWN - 1) / WIDEST_DOWN;
    const int size = WIDEST_DOWN * WIDEST_ACROSS;
    const int index = share.tile(number) / size, member = share.tile(number) % size;
    const int top = index / (p.band * across) * p.band, within = index % (p.band * across);
    const int height = max(1, min(p.band, down - top));
    const int tile = (top + within % height) * WIDEST_DOWN + member % WIDEST_DOWN;
    exists = index < down * across, is_last = share.tile(number + 1) >= down * across * size;
    row = tile / p.tiles_per_row, token = tile % p.tiles_per_row * TOKENS;
    column = (within / height * WIDEST_ACROSS + member / WIDEST_DOWN) * COLUMNS;
  }
};

DEVICE void produce(const Problem& p, const Share& share, const TensorMap& tokens, const TensorMap& weights,
                    Ring ring) {
  // Each block fetches a part of what it shares. Weights come in whole runs of 32, so the last part may be empty.
  constexpr int DOWN = CLUSTER / ACROSS, OWN_TOKENS = TOKENS / ACROSS;
  constexpr int OWN_COLUMNS = (COLUMNS / 32 + DOWN - 1) / DOWN * 32;
  const int down = blockIdx.x % DOWN, across = blockIdx.x % CLUSTER / DOWN;
  const u32 same_weights = ((1 << DOWN) - 1) << across * DOWN, same_tokens = (1 | 1 << DOWN) << down;
  for (int number = 0;; number++) {
    const Tile tile(p, share, number);
    if (!tile.exists) return;
    const int weight_set = min(tile.row, p.rows - 1) / p.rows_per_weights;
    const int run = (weight_set * p.outputs + tile.column + down * OWN_COLUMNS) / 32;
    const int2 corner = CONVOLVE ? pixel_of(p, tile.token) : int2{};
    int channel = 0, x = 0, y = 0, frame = tile.row;
    for (int step = 0; step < p.depth_steps; step++) {
      const Ring at = ring.next_to_fill(STEP_BYTES);
      int depth = step * (1024 / BITS);
      if (CONVOLVE) {
        depth = 64 * ((((frame - tile.row) * p.taps_y + y) * p.taps_x + x) * p.channel_steps + channel);
        copy_box<1>(at.tile(), tokens, at.full(), 64 * channel, corner.x + x - p.padding_x, corner.y + y - p.padding_y,
                    frame, 0);
        if (++channel == p.channel_steps) channel = 0, x++;
        if (x == p.taps_x) x = 0, y += STACK;
        if (y == p.taps_y) y = 0, frame++;
      } else {
        copy_box<ACROSS>(at.tile() + across * OWN_TOKENS * 128, tokens, at.full(), depth,
                         tile.token + across * OWN_TOKENS, tile.row, 0, 0, same_tokens);
      }
      if (down * OWN_COLUMNS >= COLUMNS) continue;
      UNROLL for (int tap = 0; tap < STACK; tap++)
        copy_box<DOWN>(at.tile() + TOKEN_BYTES + tap * WEIGHT_BYTES + down * OWN_COLUMNS * 128, weights, at.full(),
                       depth + tap * 64 * p.taps_x * p.channel_steps, 0, 0, 0, run, same_weights);
    }
  }
}

// GELU's tanh form, times 2 * `half_scale`.
DEVICE float gelu(float x, float half_scale) {
  float t = x * fmaf(x * x, 0.0356774081f, 0.7978845608f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(t));
  return fmaf(x * half_scale, t, x * half_scale);
}

// LayerNorm of one head, of which each lane of a quad has two runs of 8 outputs for two tokens.
DEVICE void normalise_head(float (&y)[2][2][8], const float* norm, float eps) {
  float gain[2];
  UNROLL for (int r = 0; r < 2; r++) {
    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i < 16; i++)
      sum += y[i / 8][r][i % 8];
    const float mean = quad_sum(sum) / 64;
    UNROLL for (int i = 0; i < 16; i++) {
      const float centred = y[i / 8][r][i % 8] -= mean;
      squares = fmaf(centred, centred, squares);
    }
    gain[r] = rsqrtf(quad_sum(squares) / 64 + eps);
  }
  UNROLL for (int i = 0; i < 16; i += 2) {
    const float2* at = (const float2*)(norm + i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8);
    const float2 weight = __ldg(at), bias = __ldg(at + 64);
    UNROLL for (int r = 0; r < 2; r++) {
      float* pair = &y[i / 8][r][i % 8];
      pair[0] = fmaf(pair[0] * gain[r], weight.x, bias.x), pair[1] = fmaf(pair[1] * gain[r], weight.y, bias.y);
    }
  }
}

// This thread's runs of 8 residuals, for its two pixels of the line that starts at `place`. Zeros where there are none.
DEVICE void load_residuals(const Problem& p, const Tile& tile, int2 place, uint4 (&runs)[COLUMNS / 32][2]) {
  UNROLL for (int r = 0; r < 2; r++) {
    const int x = place.x + threadIdx.x % 32 / 4 + 8 * r;
    const bool exists = p.residual && x < p.width && place.y < p.height;
    const i64 pixel = ((i64)tile.row * p.height + place.y) * p.width + x;
    const uint4* first = (const uint4*)p.residual + (pixel * p.outputs + tile.column) / 8 + threadIdx.x % 4;
    UNROLL for (int run = 0; run < COLUMNS / 32; run++)
      runs[run][r] = exists && tile.column + 32 * run < p.outputs ? __ldg(first + 4 * run) : uint4{};
  }
}

// What one warp does with its part of a tile: tokens `first` to `first + 15` and, with two halves, the same 64 on.
struct Epilogue {
  char* panels;
  float4* columns;  // Per two outputs, their factors and offsets: output = product * token's scale * factor + offset.
  float scale[2 * HALVES], length[2 * HALVES];
  int sent = 0;

  DEVICE Epilogue(char* scratch) {
    const int warp = threadIdx.x / 32 - 4;
    panels = scratch + warp * WARP_PANEL_BYTES;
    columns = (float4*)(scratch + 8 * WARP_PANEL_BYTES) + warp * COLUMNS / 2;
  }

  DEVICE static int token(int first, int r) { return first + r / 2 * 64 + r % 2 * 8 + threadIdx.x % 32 / 4; }

  // Before the products, so that no load is waited for after them.
  DEVICE void prepare(const Problem& p, const Tile& tile, int first) {
    const int row = min(tile.row, p.rows - 1);
    __syncwarp();
    UNROLL for (int i = 0; i < COLUMNS / 64; i++) {
      const int pair = 32 * i + threadIdx.x % 32, column = min(tile.column + 2 * pair, p.outputs - 2);
      const u32 bias = p.bias ? __ldg(p.bias + column / 2) : 0;
      float2 factor = {1, 1}, gate = {1, 1};
      if (BITS == 8) factor = __ldg((const float2*)(p.weight_scales + column));
      if (EPILOGUE == ADD && p.gate) gate = __ldg((const float2*)(p.gate + row * p.gate_stride + column));
      columns[pair] = {factor.x * gate.x, factor.y * gate.y, unpack_16_bit<FP16>(bias, 0) * gate.x,
                       unpack_16_bit<FP16>(bias, 1) * gate.y};
    }
    UNROLL for (int r = 0; r < 2 * HALVES; r++) {
      const i64 at = (i64)row * p.tokens + min(token(first, r), p.tokens - 1);
      scale[r] = BITS == 8 ? __ldg(p.token_sizes + at) : 1;
      if (OUT_BYTES == 1)
        length[r] = __ldg(p.token_sizes + (i64)p.rows * p.tokens + at) * __ldg(p.reach) + __ldg(p.reach + 1);
    }
    __syncwarp();
  }

  DEVICE void finish(const Problem& p, const TensorMap& out, const Tile& tile, int first,
                     const float (&products)[HALVES][COLUMNS / 2]) {
    if (tile.row >= p.rows) return;
    const int lane = threadIdx.x % 32;
    // One lane of a quad writes what belongs to a token.
    auto per_token = [&](int r, int count, int index, float value) {
      if (lane % 4 == 0 && token(first, r) < p.tokens)
        p.out_sizes[((i64)tile.row * p.tokens + token(first, r)) * count + index] = value;
    };
    UNROLL for (int half = 0; half < HALVES; half++) {
      const int2 place = CONVOLVE ? pixel_of(p, first + 64 * half) : int2{first + 64 * half, tile.row};
      uint4 residuals[COLUMNS / 32][2];
      if (EPILOGUE == RESIDUAL) load_residuals(p, tile, place, residuals);
      float half_scale[2] = {0.5f, 0.5f};
      UNROLL for (int r = 0; r < 2 * (OUT_BYTES == 1); r++) {
        const float out_scale = (length[2 * half + r] + 1e-12f) * (1.0f / 448);
        if (tile.column == 0) per_token(2 * half + r, 1, 0, out_scale);
        half_scale[r] = __fdividef(0.5f, out_scale);
      }
      UNROLL for (int panel = 0; panel < COLUMNS / 64; panel++) {
        if (tile.column + 64 * panel >= p.outputs) break;
        char* box = panels + sent * PANEL_BYTES;
        sent = sent + 1 == PANELS ? 0 : sent + 1;
        if (lane == 0) wait_for_stores<PANELS - 1>();
        __syncwarp();

        float y[2][2][8], squares[2] = {};
        auto write = [&](int run) {
          UNROLL for (int r = 0; r < 2; r++) {
            const int plain = (lane / 4 + 8 * r) * PANEL_ROW_BYTES + (run * 32 + lane % 4 * 8) * OUT_BYTES;
            write_8(box + (plain ^ (plain >> 3 & PANEL_ROW_BYTES - 16)), y[run][r]);
          }
        };
        UNROLL for (int run = 0; run < 2; run++) {
          UNROLL for (int j = 0; j < 4; j++) {
            const int at = 32 * panel + 16 * run;
            const float4 pair = columns[at + lane % 4 * 4 + j];
            UNROLL for (int i = 0; i < 4; i++) {
              const int r = i / 2;
              float x = fmaf(products[half][at + 4 * j + i] * scale[2 * half + r], i % 2 ? pair.y : pair.x,
                             i % 2 ? pair.w : pair.z);
              if (EPILOGUE == RESIDUAL) {
                const uint4 eight = residuals[2 * panel + run][r];
                x += unpack_16_bit<FP16>(j == 0 ? eight.x : j == 1 ? eight.y : j == 2 ? eight.z : eight.w, i % 2);
                x = x < p.floor ? p.floor : x;  // Unlike fmaxf, this keeps a NaN.
              }
              if (EPILOGUE == MEASURE) squares[r] = fmaf(x, x, squares[r]);
              y[run][r][2 * j + i % 2] = EPILOGUE == GELU ? gelu(x, half_scale[r]) : x;
            }
          }
          if (EPILOGUE != HEAD_NORM) write(run);
        }
        if (EPILOGUE == HEAD_NORM) {
          const int thirds = 3 * (tile.column + 64 * panel);
          if (thirds < 2 * p.outputs) normalise_head(y, p.norm + (thirds < p.outputs ? 0 : 64), p.eps);
          write(0), write(1);
        }
        publish_stores();
        __syncwarp();
        // ADD touches each element once, so its result does not depend on any order.
        if (lane == 0)
          store_box<EPILOGUE == ADD>(out, shared_address(box), tile.column + 64 * panel, place.x, place.y,
                                     CONVOLVE ? tile.row : 0);
        UNROLL for (int r = 0; r < 2 * (EPILOGUE == MEASURE); r++)
          per_token(2 * half + r, p.outputs / 64, tile.column / 64 + panel, quad_sum(squares[r]));
      }
    }
  }

  DEVICE static void write_8(char* to, const float (&y)[8]) {
    auto pair = [&](int i) { return pack_16_bit<FP16>(y[i], y[i + 1]); };
    if constexpr (OUT_BYTES == 1) *(uint2*)to = {pack_e4m3(y[0], y[1], y[2], y[3]), pack_e4m3(y[4], y[5], y[6], y[7])};
    else *(uint4*)to = {pair(0), pair(2), pair(4), pair(6)};
  }
};

DEVICE void consume(const Problem& p, const Share& share, const TensorMap& out, char* scratch, Ring ring, int group) {
  Epilogue epilogue(scratch);
  const u32 release_base = ring.release_base();
  const int top = ALTERNATE ? 0 : 64 * group;
  if (ALTERNATE) ring.skip(group * p.depth_steps);
  for (int number = ALTERNATE ? group : 0;; number += HALVES) {
    const Tile tile(p, share, number);
    if (!tile.exists) return wait_for_stores<0>();
    const int first = tile.token + top + threadIdx.x / 32 % 4 * 16;
    if (ALTERNATE) epilogue.prepare(p, tile, first);
    if (ALTERNATE && number > 0) named_barrier_wait(1 + group, 256);

    float products[HALVES][COLUMNS / 2];
    auto start_step = [&](bool accumulate) {
      const Ring at = ring.next_to_read();
      const u64 tokens = matrix_descriptor<128>(at.tile() + top * 128),
                weights = matrix_descriptor<128>(at.tile() + TOKEN_BYTES);
      mma_begin();
      UNROLL for (int tap = 0; tap < STACK; tap++) UNROLL
        for (int part = 0; part < 4; part++) UNROLL
          for (int half = 0; half < HALVES; half++)
            multiply(products[half], advanced(tokens, tap * LINE_BYTES + half * 64 * 128 + 32 * part),
                     advanced(weights, tap * WEIGHT_BYTES + 32 * part), accumulate || tap || part);
      mma_commit();
      return at;
    };
    Ring before = start_step(false);
    if (!ALTERNATE) epilogue.prepare(p, tile, first);
    for (int step = 1; step < p.depth_steps; step++) {
      const Ring at = start_step(true);
      mma_wait<1>();
      before.release(release_base);
      before = at;
    }
    if (ALTERNATE && !tile.is_last) named_barrier_arrive(2 - group, 256);
    UNROLL for (int half = 0; half < HALVES; half++)
      mma_wait<0>(products[half]);
    before.release(release_base);
    if (ALTERNATE) ring.skip(p.depth_steps);
    epilogue.finish(p, out, tile, first, products);
  }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
    linear(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap weights,
           const __grid_constant__ TensorMap out, const __grid_constant__ Problem p,
           const __grid_constant__ Share share) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared) + SCRATCH_BYTES};
  ring.open(ALTERNATE ? 4 : 8);
  specialise<2, 232>([&] { produce(p, share, tokens, weights, ring); },
                     [&](int group) { consume(p, share, out, shared, ring, group); });
}
