// Warp-specialised, persistent attention without a mask, for sm_90a.
//
// One producer thread streams tiles of K and V through a ring in shared memory; the blocks of a cluster each fetch a
// part and share it. Each consumer warpgroup has 64 queries, and works on one tile's softmax while the tensor cores
// multiply the tile before by its values. Tiles go from last to first, so only the first can be partial.
//
// Set by the loader: BITS (16 or 8), FP16, HEAD_DIM, CONSUMERS, CLUSTER, SLOTS, TURNS, QUERIES_IN_REGISTERS.
#include "ring.cuh"

constexpr int KEYS = 128;  // Per tile.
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
constexpr int SLOT_BYTES = TILE_BYTES + SLOT_SUFFIX_BYTES;
constexpr int QUERY_STEPS = VECTOR_BYTES / 32;
constexpr int QUERY_BYTES = QUERIES_IN_REGISTERS ? 0 : QUERIES * VECTOR_BYTES;  // Ahead of the ring.

struct Problem {
  const char* q;
  char* out;  // Contiguous [rows, queries, heads, HEAD_DIM], 16-bit.
  const float* query_scales;
  const float2* tile_scales;
  i64 q_row_bytes, q_token_bytes, q_head_bytes;
  int rows, heads, queries, keys;
  float logit_scale;  // To powers of two.
};

using Ring = RingOf<SLOT_BYTES>;  // Keys and values alternate in it.

// The tiles of queries that this block works on. A cluster's blocks take neighbouring tiles of one head.
struct Work {
  int index = blockIdx.x;

  DEVICE static int per_head(const Problem& p) { return (p.queries + QUERIES * CLUSTER - 1) / (QUERIES * CLUSTER) * CLUSTER; }
  DEVICE bool remains(const Problem& p) const { return index < per_head(p) * p.heads * p.rows; }
  DEVICE Work next() const { return {index + (int)gridDim.x}; }
  DEVICE int row_and_head(const Problem& p) const { return index / per_head(p); }
  DEVICE int row(const Problem& p) const { return row_and_head(p) / p.heads; }
  DEVICE int head(const Problem& p) const { return row_and_head(p) % p.heads; }
  // The first of this thread's two queries. The other is 8 further on.
  DEVICE int query(const Problem& p) const {
    return index % per_head(p) * QUERIES + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4;
  }
};

DEVICE void produce(const Problem& p, const TensorMap& k_map, const TensorMap& v_map, Ring ring) {
  const int rank = blockIdx.x % CLUSTER;
  for (Work work; work.remains(p); work = work.next()) {
    const int head = work.head(p), row = work.row(p);
    for (int key = (p.keys - 1) / KEYS * KEYS; key >= 0; key -= KEYS) {
      UNROLL for (int is_value = 0; is_value < 2; is_value++) {
        const Ring at = ring.next_to_fill(TILE_BYTES);
        if (is_value && VALUES_TRANSPOSED) {
          const u32 to = at.tile() + rank * (TILE_BYTES / CLUSTER);
          copy_box<CLUSTER>(to, v_map, at.full(), 0, rank * (HEAD_DIM / CLUSTER), key / KEYS, head, row);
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

// Where the `step`th 32 bytes of each vector are, in a tile of ROWS vectors.
template <int ROWS>
DEVICE constexpr int step_offset(int step) {
  return 32 * step / ROW_BYTES * ROWS * ROW_BYTES + 32 * step % ROW_BYTES;
}

// A warpgroup's queries. Registers save shared-memory bandwidth, where there are enough of them.
struct Queries {
  u32 address, fragments[4 * QUERY_STEPS];
  int barrier;

  DEVICE Queries(Ring ring, int group) : address(ring.base - QUERY_BYTES + group * 64 * VECTOR_BYTES), barrier(4 + group) {}

  DEVICE void start_loading(const Problem& p, Work work) {
    if (!QUERIES_IN_REGISTERS) named_barrier_wait(barrier, 128);
    const char* head = p.q + work.row(p) * p.q_row_bytes + work.head(p) * p.q_head_bytes;
    UNROLL for (int r = 0; r < 2; r++) {
      const char* token = head + min(work.query(p) + 8 * r, p.queries - 1) * p.q_token_bytes;
      const int lane = threadIdx.x % 4, row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r;
      if (QUERIES_IN_REGISTERS) {
        UNROLL for (int i = 0; i < 2 * QUERY_STEPS; i++) fragments[2 * i + r] = __ldg((const u32*)(token + 16 * i) + lane);
      } else {
        UNROLL for (int step = 0; step < QUERY_STEPS; step += 2) {
          const u32 plain = step_offset<64>(step) + row * ROW_BYTES + 16 * lane;
          copy_16_bytes(address + (plain ^ (plain >> 3 & ROW_BYTES - 16)), token + 32 * step + 16 * lane);
        }
      }
    }
  }

  DEVICE void finish_loading() const {
    if (QUERIES_IN_REGISTERS) return;
    publish_copies();
    named_barrier_wait(barrier, 128);
  }

  DEVICE void start_logits(Logit (&logits)[KEYS / 2], u32 keys) const {
    mma_begin();
    UNROLL for (int step = 0; step < QUERY_STEPS; step++) {
      const u64 b = advanced(matrix_descriptor<ROW_BYTES>(keys), step_offset<KEYS>(step));
      if (QUERIES_IN_REGISTERS) multiply_keys(logits, fragments + 4 * step, b, step > 0);
      else multiply_keys(logits, advanced(matrix_descriptor<ROW_BYTES>(address), step_offset<64>(step)), b, step > 0);
    }
    mma_commit();
  }
};

DEVICE void store_output(const Problem& p, Work work, const Softmax& softmax) {
  UNROLL for (int r = 0; r < 2; r++) {
    const float inverse = 1.0f / softmax.total(r);
    const int query = work.query(p) + 8 * r;
    if (query >= p.queries) continue;
    const i64 vector = ((i64)work.row(p) * p.queries + query) * p.heads + work.head(p);
    u32* to = (u32*)(p.out + vector * HEAD_DIM * 2) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < HEAD_DIM / 8; i++)
      to[4 * i] = pack_16_bit<FP16>(softmax.out[4 * i + 2 * r] * inverse, softmax.out[4 * i + 2 * r + 1] * inverse);
  }
}

DEVICE void consume(const Problem& p, Ring ring, int group) {
  const int tiles = (p.keys + KEYS - 1) / KEYS;
  Queries queries(ring, group);
  Logit logits[KEYS / 2];

  // With TURNS the warpgroups issue their products in rotation, which keeps their softmaxes apart in time.
  auto take_turn = [&] {
    if (TURNS) named_barrier_wait(1 + group, 256);
  };
  auto pass_turn = [&] {
    if (TURNS) named_barrier_arrive(1 + (group + 1) % CONSUMERS, 256);
  };

  if (group == CONSUMERS - 1) pass_turn();
  Work work;
  queries.start_loading(p, work);
  for (; work.remains(p); work = work.next()) {
    Softmax softmax(p.logit_scale, p.query_scales, p.tile_scales, work.row_and_head(p), work.query(p), p.queries, tiles);
    queries.finish_loading();
    Ring keys = ring.next_to_read();
    queries.start_logits(logits, keys.tile());
    mma_wait<0>(logits);
    keys.release();
    softmax.weigh<true>(logits, p.keys - (tiles - 1) * KEYS);
    softmax.pack(logits);

    // ptxas reorders freely between branches. Each wait for a tile is one, placed to keep the order written here.
    Ring values = ring.advance();
    if (tiles > 1) keys = ring.next_to_read();
    for (int left = tiles - 1; left > 0; left--) {
      if (COLLECT == 2) softmax.collect();
      take_turn();
      queries.start_logits(logits, keys.tile());
      if (TURNS == 2) pass_turn();
      values.wait_until_full();
      if (COLLECT != 2) softmax.collect();
      softmax.start_values(values.tile());
      if (TURNS == 1) pass_turn();
      mma_wait<1>(logits);
      keys.release();
      softmax.weigh<false>(logits, KEYS);
      const Ring next_values = ring.advance();
      if (left > 1) keys = ring.next_to_read();
      softmax.wait_values();
      values.release();
      values = next_values;
      softmax.pack(logits);
    }

    if (work.next().remains(p)) queries.start_loading(p, work.next());
    values.wait_until_full();
    softmax.collect();
    softmax.start_values(values.tile());
    softmax.wait_values();
    values.release();
    softmax.collect();
    store_output(p, work, softmax);
  }
  if (group == 0) take_turn();  // Leaves no barrier half passed.
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention(const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared) + QUERY_BYTES};
  for (int slot = 0; slot < SLOTS; slot++) fill_slot_suffix(shared + QUERY_BYTES + slot * SLOT_BYTES + TILE_BYTES);
  ring.open(4 * CONSUMERS);
  specialise<CONSUMERS, CONSUMERS == 3 ? 160 : BITS == 8 ? 240 : 232>([&] { produce(p, k_map, v_map, ring); }, [&](int group) { consume(p, ring, group); });
}
