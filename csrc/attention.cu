// Warp-specialised, persistent attention without a mask, for sm_90a.
//
// One producer thread streams tiles of K and V through a ring in shared memory; the blocks of a cluster each fetch a
// part and share it. Each consumer warpgroup keeps 64 queries in registers, and its softmax runs while the others use
// the tensor cores. Tiles go from last to first, so only the first can be partial.
//
// Other instructions issue slowly while a product runs: overlapping a warpgroup's softmax with its own products as well
// gains nothing, and polynomials for a fifth of the exponentials lose 6% at head size 64. In 8 bits, edits outside the
// main loop can change how ptxas schedules it, and its speed by 3%, so compare its machine code or time it.
//
// Set by the loader: BITS (16 or 8), FP16, OUT_BYTES, HEAD_DIM, KEYS (per tile), CONSUMERS, CLUSTER, SLOTS (even).
#include "ring.cuh"

constexpr int QUERIES = 64 * CONSUMERS;
constexpr int VECTOR_BYTES = HEAD_DIM * BITS / 8;
constexpr int TILE_BYTES = KEYS * VECTOR_BYTES;

#if BITS == 16
#include "softmax_16.cuh"
#else
#include "softmax_8.cuh"
#endif

// A tile is stored as panels of rows that are no wider than the swizzle.
constexpr int ROW_BYTES = VECTOR_BYTES < 128 ? VECTOR_BYTES : 128;
constexpr int PANEL_BYTES = KEYS * ROW_BYTES;
constexpr int SLOT_BYTES = TILE_BYTES + EXTRA_VALUE_BYTES;
constexpr int QUERY_STEPS = VECTOR_BYTES / 32;

struct Problem {
  const char* q;
  char* out;  // Contiguous [rows, queries, heads, HEAD_DIM].
  const float* query_scales;
  const float2* tile_scales;
  const float* row_scales;  // For FP8 output, the largest scale of a row's values, which no mean of them can pass.
  float* out_scales;        // The same for each query, as a linear layer reads it.
  i64 q_row_bytes, q_token_bytes, q_head_bytes;
  int rows, heads, queries, keys;
  float logit_scale;  // To powers of two.
};

using Ring = RingOf<SLOT_BYTES>;  // Keys and values alternate in it.

// The tiles of queries that this block works on. A cluster's blocks take neighbouring tiles of one head.
struct Work {
  const Share* share;
  int round = 0;

  DEVICE int index() const { return share->tile(round); }
  DEVICE int per_head(const Problem& p) const {
    return (p.queries + QUERIES * share->down - 1) / (QUERIES * share->down) * share->down;
  }
  DEVICE bool remains(const Problem& p) const { return index() < per_head(p) * p.heads * p.rows; }
  DEVICE Work next() const { return {share, round + 1}; }
  DEVICE int row_and_head(const Problem& p) const { return index() / per_head(p); }
  DEVICE int row(const Problem& p) const { return row_and_head(p) / p.heads; }
  DEVICE int head(const Problem& p) const { return row_and_head(p) % p.heads; }
  // The first of this thread's two queries. The other is 8 further on.
  DEVICE int query(const Problem& p) const {
    return index() % per_head(p) * QUERIES + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4;
  }
};

DEVICE void produce(const Problem& p, const Share& share, const TensorMap& k_map, const TensorMap& v_map, Ring ring) {
  const int rank = blockIdx.x % CLUSTER;
  for (Work work{&share}; work.remains(p); work = work.next()) {
    const int head = work.head(p), row = work.row(p);
    for (int key = (p.keys - 1) / KEYS * KEYS; key >= 0; key -= KEYS) {
      UNROLL for (int is_value = 0; is_value < 2; is_value++) {
        const Ring at = ring.next_to_fill(TILE_BYTES);
        if (is_value && VALUES_TRANSPOSED) {
          UNROLL for (int panel = 0; panel < KEYS / 128; panel++) {
            const int channel = rank * (HEAD_DIM / CLUSTER);
            copy_box<CLUSTER>(at.tile() + (panel * (HEAD_DIM + 8) + channel) * 128, v_map, at.full(), 0, channel,
                              key / 128 + panel, head, row);
          }
        } else {
          UNROLL for (int panel = 0; panel < VECTOR_BYTES / ROW_BYTES; panel++) {
            const u32 to = at.tile() + panel * PANEL_BYTES + rank * (PANEL_BYTES / CLUSTER);
            const int channel = panel * ROW_BYTES * 8 / BITS, first = key + rank * (KEYS / CLUSTER);
            copy_box<CLUSTER>(to, is_value ? v_map : k_map, at.full(), channel, first, head, row, 0);
          }
        }
      }
    }
  }
}

DEVICE void load_queries(const Problem& p, Work work, u32 (&q)[4 * QUERY_STEPS]) {
  const char* head = p.q + work.row(p) * p.q_row_bytes + work.head(p) * p.q_head_bytes + threadIdx.x % 4 * 4;
  UNROLL for (int r = 0; r < 2; r++) {
    const int query = work.query(p) + 8 * r;  // Past the end it is zeros, which draw the least power.
    const char* token = head + query * p.q_token_bytes;
    UNROLL for (int i = 0; i < 2 * QUERY_STEPS; i++)
      q[2 * i + r] = query < p.queries ? __ldg((const u32*)(token + 16 * i)) : 0;
  }
}

DEVICE void store_output(const Problem& p, Work work, Softmax& softmax) {
  const float scale = OUT_BYTES == 1 ? __ldg(p.row_scales + work.row(p)) : 1;
  softmax.gather_sums();
  UNROLL for (int r = 0; r < 2; r++) {
    const int query = work.query(p) + 8 * r;
    if (query >= p.queries) continue;
    const i64 token = (i64)work.row(p) * p.queries + query;
    softmax.store(p.out + (token * p.heads + work.head(p)) * HEAD_DIM * OUT_BYTES, r, 1 / scale);
    if (OUT_BYTES == 1 && work.head(p) == 0 && threadIdx.x % 4 == 0) p.out_scales[token] = scale;
  }
}

DEVICE void consume(const Problem& p, const Share& share, uint4* stash, Ring ring, int group) {
  const int tiles = (p.keys + KEYS - 1) / KEYS;
  const u32 release_base = ring.release_base();
  alignas(16) u32 q[4 * QUERY_STEPS];
  Logit logits[KEYS / 2];

  // The warpgroups issue their products in rotation, which keeps their softmaxes apart in time.
  auto take_turn = [&] { named_barrier_wait(1 + group, 256); };
  auto pass_turn = [&] { named_barrier_arrive(1 + (group + 1) % CONSUMERS, 256); };
  // With few registers, a thread's queries wait in shared memory during the softmax, and one product runs at a time.
  auto stashed = [&](int step) -> uint4& { return stash[step * 128 * CONSUMERS]; };
  auto start_logits = [&](Ring keys) {
    UNROLL for (int step = 0; step < QUERY_STEPS * FEW_REGISTERS; step++)
      ((uint4*)q)[step] = stashed(step);
    mma_begin();
    UNROLL for (int step = 0; step < QUERY_STEPS; step++) {
      const int offset = 32 * step / ROW_BYTES * PANEL_BYTES + 32 * step % ROW_BYTES;
      multiply_keys(logits, q + 4 * step, advanced(matrix_descriptor<ROW_BYTES>(keys.tile()), offset), step > 0);
    }
    mma_commit();
  };

  if (group == CONSUMERS - 1) pass_turn();
  Work work{&share};
  load_queries(p, work, q);
  for (; work.remains(p); work = work.next()) {
    Softmax softmax(p.logit_scale, p.query_scales, p.tile_scales, work.row_and_head(p), work.query(p), p.queries,
                    tiles);
    UNROLL for (int step = 0; step < QUERY_STEPS * FEW_REGISTERS; step++)
      stashed(step) = ((uint4*)q)[step];
    Ring keys = ring.next_to_read();
    start_logits(keys);
    mma_wait<0>(logits);
    keys.release(release_base);
    softmax.weigh<true>(logits, p.keys - (tiles - 1) * KEYS);

    Ring values = ring.next_to_read();
    for (int left = tiles - 1; left > 0; left--) {
      keys = ring.next_to_read();
      take_turn();
      softmax.start_values(values.tile());
      if (FEW_REGISTERS) softmax.wait_values<0>();
      else pass_turn();
      if (BITS == 8) {
        // A loop that runs once. Otherwise ptxas delays some of this past the next product, and spills.
        _Pragma("unroll 1") for (int once = 0; once < gridDim.y; once++) softmax.collect();
      }
      start_logits(keys);
      if (FEW_REGISTERS) pass_turn();
      else softmax.wait_values<1>();
      values.release(release_base | softmax.prepare());
      values = ring.next_to_read();
      mma_wait<0>(logits);
      keys.release(release_base);
      softmax.weigh<false>(logits, KEYS);
    }

    load_queries(p, work.next().remains(p) ? work.next() : work, q);
    softmax.start_values(values.tile());
    softmax.wait_values<0>();
    values.release(release_base);
    softmax.collect();
    store_output(p, work, softmax);
  }
  if (group == 0) take_turn();  // Leaves no barrier half passed.
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention(const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map,
              const __grid_constant__ Problem p, const __grid_constant__ Share share) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  uint4* stash = (uint4*)(shared + SLOTS * (SLOT_BYTES + 16)) + threadIdx.x - 128;
  for (int slot = 1; slot < SLOTS; slot += 2) prepare_value_slot(shared + slot * SLOT_BYTES);
  ring.open(4 * CONSUMERS);
  constexpr int REGISTERS = CONSUMERS == 3 ? 160 : BITS == 8 && HEAD_DIM == 128 ? 240 : 232;
  specialise<CONSUMERS, REGISTERS>([&] { produce(p, share, k_map, v_map, ring); },
                                   [&](int group) { consume(p, share, stash, ring, group); });
}
